"""`SinCapsule`, and its base class `Capsule`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ..runtime.call_cache import cache_call_plans
from ..runtime.fallback import get_small_input_reason
from ..sine import ops as sine_ops
from ..sine.layers import SineLayer
from ..sine.params import SineParams
from ..utils.checks import check_float, check_integer, check_parameter
from ..utils.fx import trace_forward
from ..utils.precision import apply_autocast, get_compute_dtype
from . import ops


@cache_call_plans(tensor_count=2)
def _check_and_route(
    x: Tensor, weight: Tensor, in_capsules: int, in_dim: int, out_capsules: int, iterations: int
) -> Tensor:
    if x.ndim not in (2, 3) or x.shape[-2:] != (in_capsules, in_dim):
        raise ValueError(
            f"x must have the shape (N, {in_capsules}, {in_dim}), with or without N; got {tuple(x.shape)}"
        )
    x_batched = apply_autocast(x if x.ndim == 3 else x.unsqueeze(0))
    vote_element_count = x_batched.shape[0] * in_capsules * weight.shape[0]
    fallback_reason = get_small_input_reason(x, vote_element_count, 1 << 20, on_gpu=False)
    args = ops.RoutingArgs(x=x_batched, weight=weight, out_capsules=out_capsules, iterations=iterations)
    y = ops.route_capsules(args, fallback_reason)
    return y if x.ndim == 3 else y.squeeze(0)


@cache_call_plans(tensor_count=2)
def _check_and_widen(x: Tensor, weight: Tensor) -> Tensor:
    check_float("x", x)
    check_parameter("weight", weight, x, weight.shape)
    return weight.to(get_compute_dtype(x))


@cache_call_plans(tensor_count=5)
def _check_and_compute_sine_weight(x: Tensor, raw_weight: Tensor, *other_sine_params: Any) -> Tensor:
    check_float("x", x)
    check_parameter("weight", raw_weight, x, raw_weight.shape)
    sine_params = SineParams(raw_weight, *other_sine_params)
    args = sine_ops.WeightArgs(
        *sine_params, dtype=get_compute_dtype(x), channels_last=False, raw_channels_last=False
    )
    return sine_ops.sine_weight(args, get_small_input_reason(x, raw_weight.numel(), 1 << 22))


class Capsule(nn.Module):
    """A capsule layer with dynamic routing (Sabour, Frosst and Hinton, 2017).

    It maps (N, in_capsules, in_dim) to (N, out_capsules, out_dim), where N is optional. For input capsule
    i and output capsule j, with logits that start at 0:

        vote[j, i] = W[j, i] · x[i]
        repeat `iterations` times:
            s[j]         = Σ_i softmax_j(logit[j, i]) · vote[j, i]
            y[j]         = s[j] · |s[j]| / (1 + |s[j]|²)
            logit[j, i] += vote[j, i] · y[j]

    Gradients flow through every iteration.

    Args:
        in_capsules: The number of input capsules.
        in_dim: The dimension of an input capsule.
        out_capsules: The number of output capsules.
        out_dim: The dimension of an output capsule.
        iterations: The number of routing iterations.
        device: The device of the weight.
        dtype: The dtype of the weight.

    Attributes:
        weight: The vote matrices W, (out_capsules · out_dim, in_capsules, in_dim). A row belongs to one
            component of one output capsule. It is applied in float32 or wider, also under autocast.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> layer = sk.Capsule(in_capsules=32, in_dim=8, out_capsules=10, out_dim=16)
        >>> y = layer(torch.randn(4, 32, 8))
        >>> y.shape
        torch.Size([4, 10, 16])
        >>> bool((y.norm(dim=-1) < 1).all())
        True
    """

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        *,
        iterations: int = 3,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_capsules = check_integer("in_capsules", in_capsules)
        self.in_dim = check_integer("in_dim", in_dim)
        self.out_capsules = check_integer("out_capsules", out_capsules)
        self.out_dim = check_integer("out_dim", out_dim)
        self.iterations = check_integer("iterations", iterations)
        self.weight = nn.Parameter(
            torch.empty(out_capsules * out_dim, in_capsules, in_dim, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize the weight as `nn.Linear` does, with a fan-in of in_capsules · in_dim."""
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        """Route the input capsules to the output capsules.

        Args:
            input: (N, in_capsules, in_dim) or (in_capsules, in_dim).

        Returns:
            The output capsules, (N, out_capsules, out_dim), without N if `input` has none.
        """
        if isinstance(input, Proxy):
            return trace_forward(Capsule.forward, self, input)
        weight = self._compute_vote_matrices(input)
        return _check_and_route(
            input, weight, self.in_capsules, self.in_dim, self.out_capsules, self.iterations
        )

    def _compute_vote_matrices(self, x: Tensor) -> Tensor:
        """Return the weight in float32 or wider, because each iteration amplifies its rounding error."""
        return _check_and_widen(x, self.weight)

    def extra_repr(self) -> str:
        output_sizes = f"{self.out_capsules}, {self.out_dim}"
        return f"{self.in_capsules}, {self.in_dim}, {output_sizes}, iterations={self.iterations}"


class SinCapsule(SineLayer, Capsule):
    """A `Capsule` whose vote matrices are a sine of the stored parameter.

    It maps (N, in_capsules, in_dim) to (N, out_capsules, out_dim), where N is optional. The routing is that
    of `Capsule`. For each of the out_capsules · out_dim rows p of the weight:

        W̃[p] = amplitude[p] · basis(frequency[p] · raw_weight[p] + phase[p])

    Args:
        *args: The positional arguments of `Capsule`: `in_capsules`, `in_dim`, `out_capsules` and `out_dim`.
        tunable: Whether to learn `amplitude`, `frequency` and `phase`, each (out_capsules · out_dim,) and
            initially 1, 1 and 0. Otherwise they keep these values and are stored as None.
        basis: "sin", "cos", or "identity", an experimental control without the sine.
        **kwargs: The keyword arguments of `Capsule`: `iterations`, `device` and `dtype`.

    Attributes:
        raw_weight: The learned parameter, (out_capsules · out_dim, in_capsules, in_dim).
        weight: W̃, read-only. Initially it equals the weight of a `Capsule` with the same seed.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> layer = sk.SinCapsule(32, 8, 10, 16, iterations=2, tunable=True)
        >>> layer(torch.randn(4, 32, 8)).shape
        torch.Size([4, 10, 16])
        >>> layer.raw_weight.shape
        torch.Size([160, 32, 8])
    """

    def _compute_vote_matrices(self, x: Tensor) -> Tensor:
        return _check_and_compute_sine_weight(x, *self.sine_params)
