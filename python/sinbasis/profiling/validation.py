"""The contenders for a model, the passes that they are timed on, and their accuracy check."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sinbasis_kernels import SinConvBlock2d
from sinbasis_kernels.utils.layout import to_contiguous
from sinbasis_kernels.utils.precision import (
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    compute_relative_error,
    get_conv_tf32,
    get_matmul_tf32,
)

from ..models.sonicnet import SonicNet
from . import baselines
from .nnunet_baseline import PlainConvUNet

CONTENDERS = ("sinbasis", "eager", "compiled", "plain", "plain-compiled")
SONICNET_CONTENDERS = ("nnunet", "nnunet-compiled")  # nnU-Net's own network
PASSES = ("forward", "forward+backward")


class AccuracyError(ArithmeticError):
    """A contender exceeds the documented tolerances, so it isn't timed."""


def list_contenders(model: nn.Module) -> tuple[str, ...]:
    """Return the contenders of a workload's module."""
    return CONTENDERS + SONICNET_CONTENDERS if isinstance(model, SonicNet) else CONTENDERS


def build_contender(name: str, model: nn.Module, x: Tensor) -> nn.Module:
    """Return the module that the contender `name` runs in place of `model`, on inputs like `x`."""
    if name in SONICNET_CONTENDERS:
        network = PlainConvUNet(x.shape[1], model.heads[0].out_features, x.shape[2:]).to(x.device)  # type: ignore
        return torch.compile(network, dynamic=False) if name.endswith("compiled") else network  # type: ignore
    if name == "compiled":
        torch.compiler.reset()  # All baselines share one `forward`, and so one recompilation limit.
    if name.endswith("compiled"):
        baseline = (
            baselines.make_eager_model(model) if name == "compiled" else baselines.make_plain_model(model)
        )
        return torch.compile(baseline, dynamic=False)  # type: ignore[return-value]
    return {
        "sinbasis": lambda model: model,
        "eager": baselines.make_eager_model,
        "plain": baselines.make_plain_model,
    }[name](model)


def prepare_input(name: str, x: Tensor) -> Tensor:
    """Return x, channels-last for the plain contenders on a GPU, because cuDNN is fastest in that layout."""
    if not name.startswith("plain") or not x.is_cuda or x.ndim not in (4, 5):
        return x
    return to_contiguous(x.detach(), channels_last=True).requires_grad_(x.requires_grad)


def make_autocast(x: Tensor) -> torch.autocast:
    """Return autocast to x's dtype if that is half precision. Parameters stay float32, as in training."""
    is_half = x.element_size() == 2
    return torch.autocast(x.device.type, x.dtype if is_half else None, enabled=is_half, cache_enabled=False)


def make_pass(
    name: str, module: nn.Module, x: Tensor, grad_mask: Tensor | None = None
) -> Callable[[], tuple[Tensor, ...]]:
    """Return a function that computes the output and, with backward, the gradients of x and the parameters.

    The output's gradient is random, and zero outside `grad_mask`.
    """

    def run_forward() -> Tensor:
        with make_autocast(x):
            return module(x)

    if name == "forward":
        return torch.no_grad()(lambda: (run_forward(),))
    y = run_forward().detach()
    # Drawn in bfloat16 and in index order, so that every dtype and layout gets the same values.
    random_values = torch.randn(y.shape, generator=torch.Generator(x.device).manual_seed(0), device=x.device)
    grad = torch.empty_like(y).copy_(
        (random_values if grad_mask is None else random_values * grad_mask).bfloat16()
    )
    leaves = [t for t in (x, *module.parameters()) if t.requires_grad]

    def run_forward_and_backward() -> tuple[Tensor, ...]:
        y = run_forward()
        return y.detach(), *torch.autograd.grad(y, leaves, grad)

    return run_forward_and_backward


def collect_layer_calls(model: nn.Module, x: Tensor) -> list[tuple[nn.Module, Tensor, Tensor]]:
    """Return each call of a sine or SONIC layer in a forward pass, as (layer, input, output)."""
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    layers = {layer for _, layer in baselines.iterate_layers(model)}
    hooks = [
        layer.register_forward_hook(lambda m, args, y: calls.append((m, args[0], y))) for layer in layers
    ]
    make_pass("forward", model, x)()
    for hook in hooks:
        hook.remove()
    return calls


def check_contender(name: str, module: nn.Module, model: nn.Module, x: Tensor) -> float | None:
    """Compare a contender with the float64 definition, and return its output's error.

    A ReLU or a pool can flip on a rounding error, so a model's gradients are checked layer by
    layer, and a block's away from such flips. The plain layers are torch's own, and may compute
    another function.
    """
    if name.startswith("plain") or name in SONICNET_CONTENDERS:
        return None
    # On a CPU, torch's batch norm sums a channels-last batch sequentially in float32.
    has_block = any(isinstance(layer, SinConvBlock2d) for layer in model.modules())
    tolerance_factor = 10 if name != "sinbasis" and has_block and x.is_cpu and x.dtype == torch.float32 else 1
    if isinstance(model, baselines.Layer):
        return _check_against_reference("forward+backward", module, model, x, 1, tolerance_factor)
    calls = collect_layer_calls(model, x)
    if name != "compiled":
        for layer, layer_input, y in calls:
            check_contender(
                name,
                build_contender(name, layer, layer_input),
                layer,
                layer_input.to(y.dtype).requires_grad_(),
            )
    return _check_against_reference("forward", module, model, x, max(1, len(calls)), tolerance_factor)


def _check_against_reference(
    passes: str, module: nn.Module, model: nn.Module, x: Tensor, layer_count: int, tolerance_factor: int
) -> float:
    has_conv = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in model.modules())
    uses_tf32 = (
        x.is_cuda and x.dtype == torch.float32 and (get_matmul_tf32() or (has_conv and get_conv_tf32()))
    )
    dtype = torch.float16 if uses_tf32 else x.dtype
    grad_mask = baselines.get_tie_free_mask(model, x, dtype) if isinstance(model, baselines.Block) else None
    results = make_pass(passes, module, x, grad_mask)()
    x_float64 = x.detach().double().requires_grad_(x.requires_grad)
    expected = make_pass(passes, baselines.make_reference_model(model), x_float64, grad_mask)()
    if grad_mask is not None and (first := 1 + x.requires_grad) < len(results):
        # The norm cancels an amplitude, whose gradient is then zero. So the parameters count as one vector.
        results, expected = (
            (*r[:first], torch.cat([g.flatten() for g in r[first:]])) for r in (results, expected)
        )
    errors = [compute_relative_error(*pair) for pair in zip(results, expected, strict=True)]
    for index, error in enumerate(errors):
        subject, bound = (
            ("a gradient", GRADIENT_TOLERANCE[dtype])
            if index
            else ("the output", OUTPUT_TOLERANCE[dtype] * layer_count)
        )
        if error > bound * tolerance_factor:
            raise AccuracyError(
                f"{subject} is {error:.1e} from the float64 definition, and the bound is {bound:.0e}"
            )
    return errors[0]
