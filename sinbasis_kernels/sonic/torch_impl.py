"""SONIC's stages in torch operations, for every device and rank. Arithmetic is float32 or wider.

`u` is the input of the filters, after `in_mix`. A `channels_last` pair gives the layouts of a stage's input
and output.
"""

import math

import torch
from torch import Tensor

from ..utils.layout import allocate_tensor, get_memory_format, to_contiguous
from ..utils.precision import Tf32, get_compute_dtype
from .frequency_response import FilterBank, ResolventFilterBank, TableFilterBank
from .modes import is_table
from .params import SpectralCoreArgs, TransformConfig

_BOTH_CONTIGUOUS = (False, False)  # a `channels_last` pair
_CPU_CHUNK_ELEMENTS = 1 << 21  # FFT points in one chunk on a CPU


def _flatten_positions(x: Tensor, channels_last: bool) -> Tensor:
    """Convert `x` to the compute dtype, and return a view of shape (N, C, positions)."""
    x = x.to(get_compute_dtype(x))
    return x.movedim(1, -1).flatten(1, -2).mT if channels_last else x.flatten(2)


def mix_forward(
    x: Tensor, mixer: Tensor, bias: Tensor | None, channels_last: tuple[bool, bool], tf32: Tf32 = Tf32.OFF
) -> Tensor:
    """Return mixer · x + bias at every position, for `x` (N, C_in, *size) and `mixer` (C_out, C_in)."""
    x_channels_last, y_channels_last = channels_last
    x_flat = _flatten_positions(x, x_channels_last)
    batched_mixer = mixer.to(x_flat.dtype).expand(x.shape[0], -1, -1)
    factors = (x_flat.mT, batched_mixer.mT) if y_channels_last else (batched_mixer, x_flat)
    if bias is None:
        y = torch.bmm(*factors)
    else:
        y = torch.baddbmm((bias if y_channels_last else bias[:, None]).to(x_flat.dtype), *factors)
    y = y.unflatten(1, x.shape[2:]).movedim(-1, 1) if y_channels_last else y.unflatten(2, x.shape[2:])
    return y.to(x.dtype)


def _compute_mixer_gradient(
    grad_y: Tensor, x: Tensor, mixer: Tensor, channels_last: tuple[bool, bool]
) -> Tensor:
    x_channels_last, y_channels_last = channels_last
    grad_y_flat, x_flat = _flatten_positions(grad_y, y_channels_last), _flatten_positions(x, x_channels_last)
    # BLAS takes up to twice as long if the left factor has more rows.
    if grad_y_flat.shape[1] > x_flat.shape[1]:
        return to_contiguous(torch.bmm(x_flat, grad_y_flat.mT).sum(0).T.to(mixer.dtype))
    return torch.bmm(grad_y_flat, x_flat.mT).sum(0).to(mixer.dtype)


def _compute_bias_gradient(grad_y: Tensor, bias: Tensor | None) -> Tensor | None:
    if bias is None:
        return None
    return grad_y.sum((0, *range(2, grad_y.ndim)), dtype=get_compute_dtype(grad_y)).to(bias.dtype)


def mix_backward(
    grad_y: Tensor,
    x: Tensor,
    mixer: Tensor,
    bias: Tensor | None,
    channels_last: tuple[bool, bool],
    tf32: Tf32,
    needs_input_grad: bool,
) -> tuple[Tensor | None, Tensor, Tensor | None]:
    """Return the gradients of `x`, `mixer` and `bias`."""
    x_channels_last, y_channels_last = channels_last
    grad_y, grad_x = grad_y.to(get_compute_dtype(x)), None
    if needs_input_grad:
        grad_x = mix_forward(grad_y, mixer.T, None, (y_channels_last, x_channels_last)).to(x.dtype)
    grad_mixer = _compute_mixer_gradient(grad_y, x, mixer, channels_last)
    return grad_x, grad_mixer, _compute_bias_gradient(grad_y, bias)


def compute_spectrum(x: Tensor, config: TransformConfig) -> Tensor:
    """Return the half spectrum of `x`, which is zero-padded if `config` requires it."""
    return torch.fft.rfftn(x.to(get_compute_dtype(x)), config.get_fft_size(x.shape[2:]))


def compute_gradient_spectrum(grad_y: Tensor, x: Tensor, config: TransformConfig) -> Tensor:
    """Return the half spectrum of `grad_y` on the grid of `x`, with zeros where the stride skips."""
    if max(config.stride) == 1:
        return compute_spectrum(grad_y, config)
    grad_upsampled = grad_y.new_zeros((*grad_y.shape[:2], *x.shape[2:]))
    grad_upsampled[config.get_output_slices(x.shape[2:])] = grad_y
    return compute_spectrum(grad_upsampled, config)


def invert_spectrum(spectrum: Tensor, x: Tensor, config: TransformConfig, backward: bool) -> Tensor:
    """Return the output for the input `x`, or the gradient of `x` if `backward`, from its half spectrum.

    `spectrum` must already be divided by the FFT's point count.
    """
    size = x.shape[2:]
    y = torch.fft.irfftn(spectrum, config.get_fft_size(size), norm="forward")
    y = y[(..., *map(slice, size))] if backward else y[config.get_output_slices(size)]
    channels_last = config.channels_last[0 if backward else 1]
    return to_contiguous(y.to(x.dtype, memory_format=get_memory_format(y.ndim, channels_last)), channels_last)


def _mix_spectrum(spectrum: Tensor, mixer: Tensor | None, transposed: bool = False) -> Tensor:
    """Apply a real `mixer` to the real and imaginary parts, at half the cost of a complex product."""
    if mixer is None:
        return spectrum
    return torch.view_as_complex(
        mix_forward(torch.view_as_real(spectrum), mixer.T if transposed else mixer, None, _BOTH_CONTIGUOUS)
    )


def _compute_spectral_mixer_gradient(grad_output: Tensor, input_spectrum: Tensor, mixer: Tensor) -> Tensor:
    return _compute_mixer_gradient(
        torch.view_as_real(grad_output), torch.view_as_real(input_spectrum), mixer, _BOTH_CONTIGUOUS
    )


def _make_filter_bank(x: Tensor, core_args: SpectralCoreArgs) -> FilterBank:
    filters, config = core_args.filters.to(get_compute_dtype(x)), core_args.config
    fft_size = config.get_fft_size(x.shape[2:])
    if is_table(filters):
        return TableFilterBank(filters, fft_size)
    return ResolventFilterBank(filters, config.log_parameterized, fft_size, core_args.spacing)


def decompose_core(x: Tensor, core_args: SpectralCoreArgs) -> Tensor:
    """Compute the spectral core with differentiable operations."""
    response = _make_filter_bank(x, core_args).compute_scaled_response()
    filtered = _mix_spectrum(compute_spectrum(x, core_args.config), core_args.in_mix) * response
    y = invert_spectrum(_mix_spectrum(filtered, core_args.out_mix), x, core_args.config, backward=False)
    return y if core_args.bias is None else y.add_(core_args.bias.view(-1, *[1] * (x.ndim - 2)))


def _compute_core_gradients(
    grad_y: Tensor, x: Tensor, core_args: SpectralCoreArgs
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return the gradients of `x`, the filters, `in_mix` and `out_mix`."""
    in_mix, out_mix, config = core_args.in_mix, core_args.out_mix, core_args.config
    filter_bank = _make_filter_bank(x, core_args)
    response = filter_bank.compute_scaled_response()
    x_spectrum = compute_spectrum(x, config)
    grad_y_spectrum = compute_gradient_spectrum(grad_y, x, config)
    u_spectrum = _mix_spectrum(x_spectrum, in_mix)
    grad_filtered = _mix_spectrum(grad_y_spectrum, out_mix, transposed=True)
    grad_in_mix = grad_out_mix = None
    if out_mix is not None:
        grad_out_mix = _compute_spectral_mixer_gradient(
            filter_bank.double_mirrored_bins_(grad_y_spectrum), u_spectrum * response, out_mix
        )
    cross_spectrum = u_spectrum.conj_physical_().mul_(grad_filtered)
    grad_u_spectrum = grad_filtered.mul_(response.conj_physical_())
    if in_mix is not None:
        grad_in_mix = _compute_spectral_mixer_gradient(
            grad_u_spectrum, filter_bank.double_mirrored_bins_(x_spectrum), in_mix
        )
    grad_filters = filter_bank.compute_gradient(cross_spectrum).to(core_args.filters.dtype)
    del filter_bank, response, x_spectrum, u_spectrum, cross_spectrum  # to reduce the peak memory
    grad_x = invert_spectrum(
        _mix_spectrum(grad_u_spectrum, in_mix, transposed=True), x, config, backward=True
    )
    return grad_x, grad_filters, grad_in_mix, grad_out_mix


def compute_spacing_gradient(grad_y: Tensor, x: Tensor, core_args: SpectralCoreArgs) -> Tensor:
    """Return the gradient of the spacing. Few models need it, so it uses two FFTs outside the stages."""
    filter_bank, spacing, config = _make_filter_bank(x, core_args), core_args.spacing, core_args.config
    assert isinstance(filter_bank, ResolventFilterBank)
    assert spacing is not None
    cross_spectrum = _mix_spectrum(compute_spectrum(x, config), core_args.in_mix).conj_physical_()
    cross_spectrum.mul_(
        _mix_spectrum(compute_gradient_spectrum(grad_y, x, config), core_args.out_mix, transposed=True)
    )
    grad_log_spacing = filter_bank.compute_log_spacing_gradient(cross_spectrum).view(spacing.shape)
    return (grad_log_spacing / spacing).to(spacing.dtype)


def _split_into_chunks(x: Tensor, core_args: SpectralCoreArgs) -> list[tuple[slice, SpectralCoreArgs]]:
    """Split the modes into chunks whose temporaries fit a CPU's cache and get reused.

    Returns:
        Each chunk's slice of the modes and its arguments, or an empty list if the core is not chunked.
    """
    elements_per_mode = len(x) * math.prod(core_args.config.get_fft_size(x.shape[2:]))
    chunk_size = max(1, _CPU_CHUNK_ELEMENTS // elements_per_mode)
    filters, bias = core_args.filters, core_args.bias
    if not x.is_cpu or core_args.has_mixers or is_table(filters) or chunk_size >= x.shape[1]:
        return []
    core_args = core_args._replace(config=core_args.config._replace(channels_last=_BOTH_CONTIGUOUS))
    return [
        (chunk, core_args._replace(filters=filters[chunk], bias=None if bias is None else bias[chunk]))
        for chunk in (slice(start, start + chunk_size) for start in range(0, x.shape[1], chunk_size))
    ]


def core_forward(x: Tensor, core_args: SpectralCoreArgs, tf32: Tf32) -> Tensor:
    """Return the output of the spectral core."""
    if not (chunks := _split_into_chunks(x, core_args)):
        return decompose_core(x, core_args)
    y = allocate_tensor(x, core_args.config.get_output_shape(x.shape), core_args.config.channels_last[1])
    for chunk, chunk_args in chunks:
        y[:, chunk] = decompose_core(x[:, chunk], chunk_args)
    return y


def core_backward(
    grad_y: Tensor, x: Tensor, core_args: SpectralCoreArgs, tf32: Tf32
) -> tuple[Tensor | None, ...]:
    """Return the gradients of `x`, the filters, `in_mix`, `out_mix` and the bias."""
    grad_bias = _compute_bias_gradient(grad_y, core_args.bias)
    if not (chunks := _split_into_chunks(x, core_args)):
        return *_compute_core_gradients(grad_y, x, core_args), grad_bias
    grad_x = allocate_tensor(x, x.shape, core_args.config.channels_last[0])
    grad_filters = allocate_tensor(core_args.filters, core_args.filters.shape)
    for chunk, chunk_args in chunks:
        grad_x[:, chunk], grad_filters[chunk], *_ = _compute_core_gradients(
            grad_y[:, chunk], x[:, chunk], chunk_args
        )
    return grad_x, grad_filters, None, None, grad_bias
