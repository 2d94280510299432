"""One kernel between `rfftn` and `irfftn` that applies in_mix, the filter and out_mix to each bin."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import MAX_REGISTERS, get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import get_block_offsets, load_block
from ...triton_utils.reduction import GradientReduction, allocate_partials
from ...triton_utils.tiling import cdiv, get_block_size, get_chunk_count, get_index_dtype
from ..params import SpectralCoreArgs
from ..torch_impl import compute_gradient_spectrum, compute_spectrum, invert_spectrum
from . import filters, spectrum


@triton.jit
def _get_frequencies(bins: tl.tensor, fft_size: tl.tuple) -> tl.tuple:
    """Return the frequency k of each flat bin index, and its mirror −k.

    Signs follow `fftfreq`, so the Nyquist frequency is negative in both.
    """
    k: tl.tuple = ()
    mirror_k: tl.tuple = ()
    for axis in tl.static_range(len(fft_size) - 1, -1, -1):
        fft_length = fft_size[axis]
        extent = fft_length // 2 + 1 if axis == len(fft_size) - 1 else fft_length
        index, bins = (bins % extent).to(tl.int32), bins // extent
        frequency = tl.where(2 * index < fft_length, index, index - fft_length)
        k = (frequency,) + k
        mirror_k = (tl.where(2 * index == fft_length, frequency, -frequency),) + mirror_k
    return k, mirror_k


@triton.jit
def _locate_tile(tile: tl.tuple, rows: tl.tensor, row_count: tl.tensor) -> tl.tuple:
    """Return the offsets and the mask of [batch_index, rows, columns] in a contiguous batch of matrices."""
    batch_index, columns, column_count = tile
    offsets = (batch_index * row_count + rows) * column_count + columns
    return offsets, (rows < row_count) & (columns < column_count)


@triton.jit
def _load_channels(
    x_ptr: tl.tensor, tile: tl.tuple, channels: tl.tensor, channel_count: tl.tensor
) -> tl.tensor:
    offsets, mask = _locate_tile(tile, channels, channel_count)
    return tl.load(x_ptr + offsets, mask=mask, other=0.0)


@triton.jit
def _to_complex(x: tl.tensor) -> tl.tuple:
    """Deinterleave the columns of `x` into (real, imaginary)."""
    real, imaginary = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return real, imaginary


@triton.jit
def _to_interleaved(z: tl.tuple) -> tl.tensor:
    return tl.interleave(z[0], z[1])


@triton.jit
def _dot_bf16x3(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(tl.float32), b, accumulator, input_precision="bf16x3")


_COUNT_PARAMETERS = ["batch_size", "mode_count", "has_per_sample_spacing", "chunk_count", "bin_count"]
_SIZE_PARAMETERS = ["in_channels", "out_channels", "fft_size0", "fft_size1", "fft_size2"]


@Kernel
@triton.jit(do_not_specialize=_COUNT_PARAMETERS + _SIZE_PARAMETERS)
def _pointwise_filter_kernel(
    x_ptr: tl.tensor,
    output_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    filter_partials_ptr: tl.tensor,
    in_mix_partials_ptr: tl.tensor,
    out_mix_partials_ptr: tl.tensor,
    in_mix_ptr: tl.tensor,
    out_mix_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    spacing_ptr: tl.tensor,
    batch_size: tl.tensor,
    mode_count: tl.tensor,
    has_per_sample_spacing: tl.tensor,
    in_channels: tl.tensor,
    out_channels: tl.tensor,
    chunk_count: tl.tensor,
    bin_count: tl.tensor,
    scale: tl.tensor,
    fft_size0: tl.tensor,
    fft_size1: tl.tensor,
    fft_size2: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    BLOCK_MODES: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    FIELD_COUNT: tl.constexpr,
    LOG_PARAMETERIZED: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> None:
    """y[n, :, k] = scale · out_mix · diag(T[k] + conj(T[−k])) / 2 · in_mix · x[n, :, k], plus bias at k = 0.

    The output is y. If `grad_y_ptr` is given, this is the backward pass: the output is grad_x, and the three
    partials receive partial sums of the gradients of the filters and the mixers. Either mixer may be None.

    Shapes: x, y and their gradients are half spectra, (N, channels, bin_count, 2). in_mix is (M, in_channels)
    and out_mix is (out_channels, M); their partials have a leading axis of `chunk_count`. The mixers are
    real, so they multiply interleaved real and imaginary parts directly.

    Grid: (chunk_count · cdiv(M, BLOCK_MODES),). A program processes every `chunk_count`-th tile of BLOCK_BINS
    bins, for BLOCK_MODES modes. With a mixer, BLOCK_MODES covers all modes.
    """
    IS_TABLE: tl.constexpr = FIELD_COUNT == 0
    fft_size = (fft_size0, fft_size1, fft_size2)[:RANK]
    mode_block_count, tile_count = tl.cdiv(mode_count, BLOCK_MODES), tl.cdiv(bin_count, BLOCK_BINS)
    chunk = tl.program_id(0) // mode_block_count
    mode_offsets = get_block_offsets(tl.program_id(0) % mode_block_count, BLOCK_MODES, tl.int32)
    mode_rows = mode_offsets[:, None]
    in_rows = mode_rows if in_mix_ptr is None else tl.arange(0, BLOCK_IN)[:, None]
    out_rows = mode_rows if out_mix_ptr is None else tl.arange(0, BLOCK_OUT)[:, None]
    if in_mix_ptr is not None:
        in_mix = load_block(in_mix_ptr, mode_rows, tl.trans(in_rows), mode_count, in_channels)
    if out_mix_ptr is not None:
        out_mix = load_block(out_mix_ptr, out_rows, mode_offsets[None, :], out_channels, mode_count)
    mode = filters.load_mode(
        filters_ptr, tl.minimum(mode_rows, mode_count - 1), RANK, FIELD_COUNT, LOG_PARAMETERIZED
    )
    moments = filters.init_moments((BLOCK_MODES, BLOCK_BINS), RANK, IS_TABLE)
    grad_in_mix = tl.zeros((BLOCK_MODES, BLOCK_IN), tl.float32)
    grad_out_mix = tl.zeros((BLOCK_OUT, BLOCK_MODES), tl.float32)

    # Compiler workaround: loop-invariant code motion would hoist values and raise register pressure.
    for index in tl.range(
        chunk, batch_size * tile_count, chunk_count, num_stages=NUM_STAGES, disable_licm=True
    ):
        sample = tl.cast(index // tile_count, INDEX_DTYPE)
        bins = get_block_offsets(index % tile_count, BLOCK_BINS, INDEX_DTYPE)[None, :]
        columns = get_block_offsets(index % tile_count, 2 * BLOCK_BINS, INDEX_DTYPE)[None, :]
        tile = (sample, columns, 2 * bin_count.to(INDEX_DTYPE))
        x = _load_channels(x_ptr, tile, in_rows, in_channels)
        u = _to_complex(x if in_mix_ptr is None else _dot_bf16x3(in_mix, x))
        k, mirror_k = _get_frequencies(bins, fft_size)
        k = filters.match_dot_layout(k, u[0], IS_TABLE)
        mirror_k = filters.match_dot_layout(mirror_k, u[0], IS_TABLE)
        bin_mask = (mode_rows < mode_count) & (bins < bin_count)
        spacing_row, plane = sample * has_per_sample_spacing, sample * mode_count + mode_rows
        response = filters.bind_to_grid(
            mode, fft_size, spacing_ptr, spacing_row, filter_partials_ptr, plane, bin_mask, IS_TABLE
        )
        real, imaginary = filters.evaluate_response(response, k, IS_TABLE)
        mirror_real, mirror_imaginary = filters.evaluate_response(response, mirror_k, IS_TABLE)
        gain = spectrum.scale_parts((real + mirror_real, imaginary - mirror_imaginary), scale / 2)
        v = filters.complex_multiply(gain, u)
        if grad_y_ptr is None:
            output = _to_interleaved(v) if out_mix_ptr is None else _dot_bf16x3(out_mix, _to_interleaved(v))
            if bias_ptr is not None:
                is_dc = columns == 0
                bias = tl.load(bias_ptr + out_rows, out_rows < out_channels, other=0.0).to(tl.float32)
                output += tl.where(is_dc, bias, 0.0)
            offsets, mask = _locate_tile(tile, out_rows, out_channels)
        else:
            grad_y = _load_channels(grad_y_ptr, tile, out_rows, out_channels)
            grad_v = _to_complex(grad_y if out_mix_ptr is None else _dot_bf16x3(tl.trans(out_mix), grad_y))
            grad_u = filters.complex_multiply((gain[0], -gain[1]), grad_v)
            weight = tl.where(k[-1] > 0, 2.0, 1.0)  # Bins whose mirror is not stored count twice.
            if in_mix_ptr is not None:
                weighted_grad_u = _to_interleaved(spectrum.scale_parts(grad_u, weight))
                grad_in_mix = _dot_bf16x3(weighted_grad_u, tl.trans(x), grad_in_mix)
            if out_mix_ptr is not None:
                weighted_v = _to_interleaved(spectrum.scale_parts(v, weight))
                grad_out_mix = _dot_bf16x3(grad_y, tl.trans(weighted_v), grad_out_mix)
            cross_spectrum = filters.complex_multiply((grad_v[0], -grad_v[1]), u)
            if IS_TABLE:  # A table entry's gradient comes from its own bin alone.
                filters.add_moments(
                    moments, response, k, spectrum.scale_parts(cross_spectrum, scale), IS_TABLE
                )
            else:
                cross_spectrum = spectrum.scale_parts(cross_spectrum, weight * (scale / 2))
                moments = filters.add_moments(moments, response, k, cross_spectrum, IS_TABLE)
                if BLOCK_MODES > 16:  # Compiler workaround for register spills: see `force_recompute`.
                    opaque_fft_size = [spectrum.force_recompute(fft_length) for fft_length in fft_size]
                    mirror_k = _get_frequencies(bins, opaque_fft_size)[1]
                    mirror_k = filters.match_dot_layout(mirror_k, u[0], IS_TABLE)
                conjugate = (cross_spectrum[0], -cross_spectrum[1])
                moments = filters.add_moments(moments, response, mirror_k, conjugate, IS_TABLE)
            if in_mix_ptr is None:
                output = _to_interleaved(grad_u)
            else:
                output = _dot_bf16x3(tl.trans(in_mix), _to_interleaved(grad_u))
            offsets, mask = _locate_tile(tile, in_rows, in_channels)
        tl.store(output_ptr + offsets, output, mask=mask)

    if grad_y_ptr is not None:
        partials_rows = chunk * mode_count + mode_offsets
        filters.store_moments(
            filter_partials_ptr, partials_rows, moments, mode_offsets < mode_count, IS_TABLE
        )
        if in_mix_ptr is not None:
            offsets, mask = _locate_tile((chunk, tl.trans(in_rows), in_channels), mode_rows, mode_count)
            tl.store(in_mix_partials_ptr + offsets, grad_in_mix, mask=mask)
        if out_mix_ptr is not None:
            offsets, mask = _locate_tile((chunk, mode_offsets[None, :], mode_count), out_rows, out_channels)
            tl.store(out_mix_partials_ptr + offsets, grad_out_mix, mask=mask)


class _GradientPartials(NamedTuple):
    """The partial sums of each parameter's gradient. All are None in the forward pass."""

    filters: Tensor | None = None
    in_mix: Tensor | None = None
    out_mix: Tensor | None = None


def _filter_spectrum(
    x: Tensor, grad_y_spectrum: Tensor | None, core: SpectralCoreArgs
) -> tuple[Tensor, _GradientPartials]:
    """Return the spectrum of y or, if `grad_y_spectrum` is given, the spectrum of grad_x and the partials."""
    device_properties, fft_size = get_device_properties(x), core.config.get_fft_size(x.shape[2:])
    is_backward = grad_y_spectrum is not None
    x_spectrum = torch.view_as_real(compute_spectrum(x, core.config).contiguous())
    batch_size, in_channels, *spectrum_size = x_spectrum.shape[:-1]
    mode_count, bin_count = len(core.filters), math.prod(spectrum_size)
    out_channels = mode_count if core.out_mix is None else len(core.out_mix)
    block_modes = get_block_size(mode_count) if core.has_mixers else 4
    is_register_bound = core.has_mixers and is_backward
    block_bins = device_properties.config.scale_tile(256 if is_register_bound else 512) // block_modes
    mode_block_count = cdiv(mode_count, block_modes)
    chunk_count = get_chunk_count(
        device_properties, batch_size * cdiv(bin_count, block_bins), mode_block_count, programs_per_sm=8
    )
    output = x_spectrum.new_empty(
        (batch_size, in_channels if is_backward else out_channels, *spectrum_size, 2)
    )
    partials = _GradientPartials()
    if is_backward:
        partials = _GradientPartials(
            in_mix=None if core.in_mix is None else allocate_partials(chunk_count, core.in_mix),
            out_mix=None if core.out_mix is None else allocate_partials(chunk_count, core.out_mix),
            filters=filters.allocate_filter_partials(core.filters, chunk_count, batch_size),
        )
    _pointwise_filter_kernel[(chunk_count * mode_block_count,)](
        x_ptr=x_spectrum,
        output_ptr=output,
        grad_y_ptr=grad_y_spectrum,
        filter_partials_ptr=partials.filters,
        in_mix_partials_ptr=partials.in_mix,
        out_mix_partials_ptr=partials.out_mix,
        in_mix_ptr=core.in_mix,
        out_mix_ptr=core.out_mix,
        bias_ptr=core.bias,
        **filters.get_filter_arguments(core),
        **filters.get_fft_size_arguments(fft_size),
        batch_size=batch_size,
        in_channels=in_channels,
        out_channels=out_channels,
        chunk_count=chunk_count,
        bin_count=bin_count,
        scale=1 / math.prod(fft_size),
        BLOCK_BINS=block_bins,
        BLOCK_MODES=block_modes,
        BLOCK_IN=get_block_size(in_channels, block_modes),
        BLOCK_OUT=get_block_size(out_channels, block_modes),
        NUM_STAGES=1 if is_register_bound and block_modes > 16 else 2,
        INDEX_DTYPE=get_index_dtype(x_spectrum, output, grad_y_spectrum),
        maxnreg=MAX_REGISTERS if is_register_bound else None,
    )
    return torch.view_as_complex(output), partials


def _reduce_mixer_gradient(partials: Tensor | None, mixer: Tensor | None) -> Tensor | None:
    if partials is None or mixer is None:
        return None
    return GradientReduction.allocate(partials, mixer).reduce().weight


def forward(x: Tensor, core: SpectralCoreArgs) -> Tensor:
    """Return y = real(ifftn(out_mix · diag(T) · in_mix · fftn(x))) + bias."""
    return invert_spectrum(_filter_spectrum(x, None, core)[0], x, core.config, backward=False)


def backward(
    grad_y: Tensor, x: Tensor, core: SpectralCoreArgs
) -> tuple[Tensor, Tensor | None, Tensor, list[Tensor | None]]:
    """Return grad_x, the filters' partials, each plane's sum of `grad_y`, and [grad_in_mix, grad_out_mix]."""
    grad_y_spectrum = torch.view_as_real(compute_gradient_spectrum(grad_y, x, core.config).contiguous())
    grad_x_spectrum, partials = _filter_spectrum(x, grad_y_spectrum, core._replace(bias=None))
    grad_mixers = [
        _reduce_mixer_gradient(partials.in_mix, core.in_mix),
        _reduce_mixer_gradient(partials.out_mix, core.out_mix),
    ]
    grad_x = invert_spectrum(grad_x_spectrum, x, core.config, backward=True)
    plane_sums = grad_y_spectrum.flatten(2)[..., 0]  # the real part of each DC bin
    return grad_x, partials.filters, plane_sums, grad_mixers
