"""Capsule routing as a registered op. It saves its inputs and each iteration's weighted sum of votes."""

from typing import NamedTuple

from torch import Tensor

from ..runtime.registration import register_op
from ..runtime.stages import Stage
from ..utils.layout import allocate_tensor, to_contiguous
from ..utils.precision import get_compute_dtype, get_matmul_tf32
from . import torch_impl

ROUTING = Stage(
    "routing",
    torch_impl=torch_impl.forward,
    triton_impl="capsule.kernels.routing:forward",
    activation_count=1,
)
ROUTING_BACKWARD = Stage(
    "routing backward",
    torch_impl=torch_impl.backward,
    triton_impl="capsule.kernels.routing:backward",
    activation_count=3,
)


class RoutingArgs(NamedTuple):
    x: Tensor  # (N, in_capsules, in_dim)
    weight: Tensor  # (out_capsules · out_dim, in_capsules, in_dim)
    out_capsules: int
    iterations: int


def _run_forward(backend: str, args: RoutingArgs) -> tuple[Tensor, Tensor]:
    x, weight = to_contiguous(args.x), to_contiguous(args.weight)
    return ROUTING(backend, x, weight, args.out_capsules, args.iterations, get_matmul_tf32())


def _run_backward(
    backend: str, args: RoutingArgs, needs_input_grad: bool, grad: Tensor, vote_sums: Tensor
) -> tuple[Tensor, Tensor]:
    tensors = map(to_contiguous, (grad, vote_sums, args.x, args.weight))
    return ROUTING_BACKWARD(backend, *tensors, get_matmul_tf32())


def _allocate_outputs(backend: str, args: RoutingArgs) -> tuple[Tensor, Tensor]:
    x = args.x
    shape = x.shape[0], args.out_capsules, args.weight.shape[0] // args.out_capsules
    return allocate_tensor(x, shape), allocate_tensor(
        x, (args.iterations, *shape), dtype=get_compute_dtype(x)
    )


def _allocate_gradients(args: RoutingArgs, needs_input_grad: bool) -> tuple[Tensor, Tensor]:
    return allocate_tensor(args.x, args.x.shape), allocate_tensor(args.weight, args.weight.shape)


route_capsules = register_op(
    "route_capsules",
    RoutingArgs,
    differentiable_input_count=2,
    saved_names=("vote_sums",),
    decomposition=lambda args: torch_impl.decompose_routing(*args),
    forward=_run_forward,
    fake_forward=_allocate_outputs,
    backward=_run_backward,
    fake_backward=_allocate_gradients,
)
