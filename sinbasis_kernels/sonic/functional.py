"""`sonic_conv` and `spectral_conv`, and the argument validation that they share with the layers."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ..runtime.call_cache import cache_call_plans
from ..runtime.fallback import get_small_input_reason
from ..utils.checks import (
    check_choice,
    check_dtype_and_device,
    check_float,
    check_parameter,
    ensure_batch_dim,
    to_int_tuple,
)
from ..utils.fx import trace_function
from ..utils.layout import is_channels_last
from ..utils.precision import apply_autocast, get_compute_dtype
from ..utils.torch_internals import are_transforms_active
from . import ops
from .modes import Modes, is_table, pack_modes

BOUNDARIES = ("circular", "zeros")
Spacing = float | Sequence[float] | Tensor


def sonic_conv(
    x: Tensor,
    modes: Modes,
    in_mix: Tensor | None = None,
    out_mix: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    spacing: Spacing = 1.0,
    boundary: str = "circular",
) -> Tensor:
    """Apply a SONIC convolution: a global convolution with M oriented filters between two channel mixers.

    With the frequency responses T that `Modes` defines:

        y = real(ifftn(out_mix · diag(T) · in_mix · fftn(x))) + bias

    Parameters may be float32 or have the dtype of `x`.

    Args:
        x: The input, (N, C_in, *size) or (C_in, *size), with d = 1, 2 or 3 spatial axes.
        modes: The M filters. The shape of `modes.direction`, (M, d), determines d.
        in_mix: The input mixer, (M, C_in), or None for the identity, which needs C_in = M.
        out_mix: The output mixer, (C_out, M), or None for the identity, which gives C_out = M.
        bias: (C_out,), or None for no bias.
        stride: The subsampling step of the output: an integer, or one for each axis.
        spacing: The distance between grid points: a number, one for each axis, or a tensor (N, d) with a
            row for each sample. A tensor may require a gradient.
        boundary: "circular", or "zeros" to zero-pad each axis to twice its length.

    Returns:
        The output, (N, C_out, *ceil(size / stride)), without N if `x` has none. It has the dtype of `x`,
        or autocast's, and is channels-last if `x` is.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> ones = torch.ones(3)
        >>> modes = sk.Modes(
        ...     amplitude=ones, phase=0 * ones, damping=0.2 * ones, frequency=0 * ones,
        ...     diffusion=0.02 * ones, direction=torch.randn(3, 2),
        ... )
        >>> sk.sonic_conv(torch.randn(1, 5, 31, 33), modes, in_mix=torch.randn(3, 5), stride=2).shape
        torch.Size([1, 3, 16, 17])
    """
    if isinstance(x, Proxy):
        return trace_function(
            sonic_conv, x, modes, in_mix, out_mix, bias, stride=stride, spacing=spacing, boundary=boundary
        )
    if not isinstance(modes, Modes):
        raise TypeError(f"modes must be a Modes; got {type(modes).__name__}")
    packed_modes, rank = _check_and_pack_modes(x, *modes), modes.direction.shape[1]
    if _is_host_readable(modes.damping) and ((modes.damping <= 0).any() or (modes.diffusion < 0).any()):
        raise ValueError(
            "modes.damping must be above 0 and modes.diffusion at least 0; "
            f"got minimum values of {modes.damping.min():g} and {modes.diffusion.min():g}"
        )
    strides = to_int_tuple("stride", stride, rank)
    zero_padded = check_choice("boundary", boundary, BOUNDARIES) == "zeros"
    spacing_tensor = make_spacing_tensor(spacing, x, rank)
    return check_and_convolve(
        x, packed_modes, in_mix, out_mix, bias, spacing_tensor, strides, zero_padded, False
    )


@cache_call_plans(tensor_count=7)
def _check_and_pack_modes(x: Tensor, *fields: Tensor) -> Tensor:
    modes = Modes(*fields)
    check_float("x", x)
    check_parameter("modes.direction", modes.direction, x, ("M", "d"))
    mode_count, rank = modes.direction.shape
    if rank > 3:
        raise ValueError(f"modes.direction must have 1, 2 or 3 components; got {rank}")
    for name, field in zip(Modes._fields[:5], modes[:5], strict=True):  # all but `direction`
        check_parameter(f"modes.{name}", field, x, (mode_count,), ", one for each direction")
    return pack_modes(modes)


def spectral_conv(
    x: Tensor, response: Tensor, in_mix: Tensor | None = None, out_mix: Tensor | None = None
) -> Tensor:
    """Apply a circular convolution with M tabulated frequency responses between two channel mixers.

    Over the d spatial axes:

        y = irfftn(out_mix · diag(response) · in_mix · rfftn(x))

    Where the columns of `response` at 0 and Nyquist are not Hermitian, the result on every device is that
    of `torch.fft.irfftn` on a CPU.

    Args:
        x: The input, (N, C_in, *size) or (C_in, *size), with d = 1, 2 or 3 spatial axes.
        response: A complex tensor, (M, *size[:-1], size[-1] // 2 + 1). Its rank determines d. It may
            require a gradient.
        in_mix: The input mixer, (M, C_in), or None for the identity, which needs C_in = M.
        out_mix: The output mixer, (C_out, M), or None for the identity, which gives C_out = M.

    Returns:
        The output, (N, C_out, *size), without N if `x` has none. It has the dtype of `x`, or autocast's,
        and is channels-last if `x` is.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> x = torch.randn(2, 3, 8, 8)
        >>> all_pass = torch.ones(3, 8, 5, dtype=torch.complex64)
        >>> torch.allclose(sk.spectral_conv(x, all_pass), x, atol=1e-5)
        True
    """
    if isinstance(x, Proxy):
        return trace_function(spectral_conv, x, response, in_mix, out_mix)
    if not isinstance(response, Tensor) or not response.is_complex():
        raise TypeError(
            f"response must be a complex tensor; got {getattr(response, 'dtype', type(response).__name__)}"
        )
    rank = response.ndim - 1
    if rank not in (1, 2, 3):
        raise ValueError(
            f"response must have an axis of filters and 1, 2 or 3 of frequency; got {tuple(response.shape)}"
        )
    table, size = torch.view_as_real(response.resolve_conj()), ensure_batch_dim(x, rank).shape[2:]
    check_parameter("response", table[..., 0], x, ("M", *size[:-1], size[-1] // 2 + 1), ", to match rfftn(x)")
    return convolve_with_table(x, table, in_mix, out_mix)


def convolve_with_table(
    x: Tensor, table: Tensor, in_mix: Tensor | None = None, out_mix: Tensor | None = None
) -> Tensor:
    """Apply a circular convolution with the responses in `table`, (M, *half spectrum, 2)."""
    return check_and_convolve(x, table, in_mix, out_mix, None, None, (1,) * (table.ndim - 2), False, False)


def check_operands(
    x: Tensor, filters: Tensor, in_mix: Tensor | None, out_mix: Tensor | None, bias: Tensor | None, rank: int
) -> int:
    """Validate the parameters against `x`, which has `rank` spatial axes, and return C_out."""
    mode_count = filters.shape[0]
    check_dtype_and_device("the weight" if is_table(filters) else "modes", filters, x)
    channel_count, out_channels = x.shape[-rank - 1], mode_count
    if in_mix is not None:
        check_parameter("in_mix", in_mix, x, (mode_count, "C_in"), ", a row for each mode")
    in_channels = mode_count if in_mix is None else in_mix.shape[1]
    if channel_count != in_channels:
        raise ValueError(
            f"x must have {in_channels} channels; got {channel_count}, in the shape {tuple(x.shape)}"
        )
    if out_mix is not None:
        check_parameter("out_mix", out_mix, x, ("C_out", mode_count), ", a column for each mode")
        out_channels = out_mix.shape[0]
    if bias is not None:
        check_parameter("bias", bias, x, (out_channels,), ", one for each output channel")
    return out_channels


@cache_call_plans(tensor_count=6)
def check_and_convolve(
    x: Tensor,
    filters: Tensor,
    in_mix: Tensor | None,
    out_mix: Tensor | None,
    bias: Tensor | None,
    spacing: Tensor | None,
    stride: tuple[int, ...],
    zero_padded: bool,
    log_parameterized: bool,
    /,
) -> Tensor:
    """Validate the tensors against each other, and call the operator.

    `filters` is a matrix of packed modes or a response table. `stride` has one entry for each spatial axis.
    """
    x_batched = ensure_batch_dim(x, len(stride))
    check_operands(x, filters, in_mix, out_mix, bias, len(stride))
    needs_spacing_grad = spacing is not None and spacing.requires_grad
    # For modes, the operator's backward is faster than autograd at every size. For a table it is faster
    # only on larger inputs.
    fallback_reason = (
        get_small_input_reason(x, x.numel(), 1 << 17, on_gpu=False) if is_table(filters) else None
    )
    args = ops.SonicOpArgs(
        x=apply_autocast(x_batched),
        filters=filters,
        in_mix=in_mix,
        out_mix=out_mix,
        bias=bias,
        spacing=spacing,
        stride=stride,
        zero_padded=zero_padded,
        log_parameterized=log_parameterized,
        needs_spacing_grad=needs_spacing_grad,
        channels_last=is_channels_last(x_batched),
    )
    y = ops.sonic_conv(args, fallback_reason)
    return y if x_batched is x else y.squeeze(0)


def _is_host_readable(values: Tensor) -> bool:
    """Return whether the host can read `values` with no device synchronization and no graph break."""
    if torch.compiler.is_compiling() or are_transforms_active():
        return False
    return values.is_cpu and type(values) in (Tensor, torch.nn.Parameter)


def _is_positive_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 < value < math.inf  # type: ignore[operator]


def check_spacing(spacing: Any, rank: int) -> list[float]:
    """Validate a scalar or per-axis `spacing`, and return one number for each of the `rank` axes."""
    spacing = spacing.tolist() if hasattr(spacing, "tolist") else spacing
    values: list[Any] = list(spacing) if isinstance(spacing, tuple | list) else [spacing] * rank
    if len(values) != rank or not all([_is_positive_finite(value) for value in values]):
        raise ValueError(f"spacing must be a positive, finite number, or {rank} of them; got {spacing!r}")
    return values


def make_spacing_tensor(spacing: Spacing, x: Tensor, rank: int) -> Tensor | None:
    """Validate `spacing`, and return it as (d,) or (N, d) on the device of `x`.

    A `spacing` that is not a tensor and equals 1 on every axis gives None.
    """
    check_float("x", x)
    dtype = get_compute_dtype(x)
    if not isinstance(spacing, Tensor):
        values = check_spacing(spacing, rank)
        if all([value == 1 for value in values]):
            return None
        # Filled on the device: a copy from the host would synchronize, and a CUDA graph can't capture it.
        if isinstance(spacing, int | float):
            return x.new_ones(rank, dtype=dtype) * spacing
        return torch.stack([x.new_ones((), dtype=dtype) * value for value in values])
    valid_shapes = (), (rank,), (ensure_batch_dim(x, rank).shape[0], rank)
    if spacing.ndim > 2 or spacing.shape != valid_shapes[spacing.ndim]:
        raise ValueError(
            f"spacing must have the shape {valid_shapes[1]} or {valid_shapes[2]}; got {tuple(spacing.shape)}"
        )
    if _is_host_readable(spacing):
        invalid_values = spacing[~((spacing > 0) & spacing.isfinite())]
        if invalid_values.numel():
            raise ValueError(f"spacing must be positive and finite; got {invalid_values[0]:g}")
    spacing = spacing.to(x.device, dtype)
    return spacing if spacing.ndim else spacing.expand(rank)
