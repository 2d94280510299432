"""Device functions for arithmetic on the real spectrum that `dft` produces, at rank 1, 2 or 3.

If a bin's (cosine, sine) pair is read as c + j·s with j² = −1, circular convolution is a bin-wise product.
The *DC/Nyquist bin* (bin 0 of an even axis, which holds the even and the odd sum) obeys the same product
with j² = +1. Each axis has its own j, so a spectrum of rank d is a tuple of 2^d real tiles, its *parts*.
The first half of the tuple holds the first axis's cosines, and the second half holds its sines.

An axis is a tuple (k, paired_k, is_dc_nyquist): the two frequencies of each bin, and a mask.
"""

import triton
import triton.language as tl

from . import filters


@triton.jit
def make_axis(bins: tl.tensor, fft_length: tl.tensor) -> tl.tuple:
    """Return (k, paired_k, is_dc_nyquist) for the bin indices `bins`.

    Frequencies are in cycles per `fft_length` samples. `paired_k` is −k, or the negative Nyquist frequency
    in the DC/Nyquist bin. In a padding bin, both frequencies are the out-of-range value `fft_length`.
    """
    is_dc_nyquist, is_valid = (bins == 0) & (fft_length % 2 == 0), 2 * bins < fft_length
    paired_k = tl.where(is_dc_nyquist, -(fft_length // 2), -bins)
    return tl.where(is_valid, bins, fft_length), tl.where(is_valid, paired_k, fft_length), is_dc_nyquist


@triton.jit
def match_axes_to_dot_layout(axes: tl.tuple, part: tl.tensor, IS_TABLE: tl.constexpr) -> tl.tuple:
    """Return `axes` unchanged in value, with the frequencies in the register layout of `part`.

    Compiler workaround for a layout conversion through shared memory: see `filters.match_dot_layout`.
    """
    result: tl.tuple = ()
    for i in tl.static_range(len(axes)):
        k, paired_k, is_dc_nyquist = axes[i]
        result += (filters.match_dot_layout((k, paired_k), part, IS_TABLE) + (is_dc_nyquist,),)
    return result


@triton.jit
def force_recompute(fft_length: tl.tensor) -> tl.tensor:
    """Return `fft_length` plus a zero that the compiler cannot fold: every grid here is one-dimensional.

    Compiler workaround: common subexpression elimination would merge two evaluations of the filter, and keep
    its temporaries live between them, which spills registers. Frequencies that are derived from this value
    are distinct expressions, so the filter is evaluated again.
    """
    return fft_length + tl.program_id(1)


@triton.jit
def _unstack_parts(stacked: tl.tensor) -> tl.tuple:
    if len(stacked.shape) == 2:
        return (stacked,)
    else:
        cosines, sines = tl.split(stacked)
        return _unstack_parts(cosines) + _unstack_parts(sines)


@triton.jit
def _stack_parts(parts: tl.tuple) -> tl.tensor:
    HALF: tl.constexpr = len(parts) // 2
    if HALF == 0:
        return parts[0]
    else:
        return tl.join(_stack_parts(parts[:HALF]), _stack_parts(parts[HALF:]))


@triton.jit
def split_into_parts(tile: tl.tensor, RANK: tl.constexpr) -> tl.tuple:
    """Deinterleave a tile of the spectrum into its 2^RANK parts. No value moves between threads.

    The first axis is along the tile's height, with cosines and sines alternating in groups of 8 rows. The
    last axis has its pairs in adjacent columns. A middle axis has its cosines in the tile's left half.
    """
    HEIGHT: tl.constexpr = tile.shape[0] // 2
    WIDTH: tl.constexpr = tile.shape[1] >> (RANK - 1)
    grouped = tl.reshape(tile, (HEIGHT // 8, 2, 8, 1 + (RANK > 2), WIDTH, 1 + (RANK > 1)))
    stacked = tl.reshape(tl.permute(grouped, (0, 2, 4, 5, 3, 1)), (HEIGHT, WIDTH, 2, 2, 2)[: 2 + RANK])
    return _unstack_parts(stacked)


@triton.jit
def join_parts(parts: tl.tuple, RANK: tl.constexpr) -> tl.tensor:
    """Interleave parts into one tile: the inverse of `split_into_parts`."""
    HEIGHT: tl.constexpr = parts[0].shape[0]
    WIDTH: tl.constexpr = parts[0].shape[1]
    grouped = tl.reshape(_stack_parts(parts), (HEIGHT // 8, 8, WIDTH, 1 + (RANK > 1), 1 + (RANK > 2), 2))
    return tl.reshape(tl.permute(grouped, (0, 5, 1, 4, 2, 3)), (2 * HEIGHT, WIDTH << (RANK - 1)))


@triton.jit
def scale_parts(parts: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """Return factor · parts."""
    result: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        result += (parts[i] * factor,)
    return result


@triton.jit
def add_scaled(a: tl.tuple, b: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """Return a + factor · b, for tuples of equal length."""
    result: tl.tuple = ()
    for i in tl.static_range(len(a)):
        result += (a[i] + b[i] * factor,)
    return result


@triton.jit
def conjugate_parts(parts: tl.tuple, axes: tl.tuple) -> tl.tuple:
    """Return the parts of the adjoint convolution: the complex conjugate, except in DC/Nyquist bins."""
    HALF: tl.constexpr = len(parts) // 2
    if HALF == 0:
        return parts
    else:
        _, _, is_dc_nyquist = axes[0]
        return conjugate_parts(parts[:HALF], axes[1:]) + scale_parts(
            conjugate_parts(parts[HALF:], axes[1:]), tl.where(is_dc_nyquist, 1.0, -1.0)
        )


@triton.jit
def multiply_parts(a: tl.tuple, b: tl.tuple, axes: tl.tuple) -> tl.tuple:
    """Return the parts of the circular convolution of the arrays whose parts are `a` and `b`."""
    HALF: tl.constexpr = len(a) // 2
    if HALF == 0:
        return (a[0] * b[0],)
    else:
        _, _, is_dc_nyquist = axes[0]
        inner_axes, j_squared = axes[1:], tl.where(is_dc_nyquist, 1.0, -1.0)
        cosines = add_scaled(
            multiply_parts(a[:HALF], b[:HALF], inner_axes),
            multiply_parts(a[HALF:], b[HALF:], inner_axes),
            j_squared,
        )
        sines = add_scaled(
            multiply_parts(a[:HALF], b[HALF:], inner_axes),
            multiply_parts(a[HALF:], b[:HALF], inner_axes),
            1.0,
        )
        return cosines + sines


@triton.jit
def _divide_by_j(real: tl.tuple, imaginary: tl.tuple, is_dc_nyquist: tl.tensor) -> tl.tuple:
    """Multiply complex parts by the value of 1/j at frequency k: i, or 1 in the DC/Nyquist bin."""
    result_real: tl.tuple = ()
    result_imaginary: tl.tuple = ()
    for i in tl.static_range(len(real)):
        result_real += (tl.where(is_dc_nyquist, real[i], -imaginary[i]),)
        result_imaginary += (tl.where(is_dc_nyquist, imaginary[i], real[i]),)
    return result_real, result_imaginary


@triton.jit
def _gather_response(
    response: tl.tuple, outer_k: tl.tuple, axes: tl.tuple, IS_TABLE: tl.constexpr
) -> tl.tuple:
    """Return T's (real, imaginary) parts over `axes`, at the frequencies `outer_k` of the preceding axes."""
    if len(axes) == 0:
        response_real, response_imaginary = filters.evaluate_response(response, outer_k, IS_TABLE)
        return (response_real,), (response_imaginary,)
    else:
        k, paired_k, is_dc_nyquist = axes[0]
        real, imaginary = _gather_response(response, outer_k + (k,), axes[1:], IS_TABLE)
        paired_real, paired_imaginary = _gather_response(response, outer_k + (paired_k,), axes[1:], IS_TABLE)
        sine_real, sine_imaginary = _divide_by_j(
            add_scaled(real, paired_real, -1.0), add_scaled(imaginary, paired_imaginary, -1.0), is_dc_nyquist
        )
        return (
            add_scaled(real, paired_real, 1.0) + sine_real,
            add_scaled(imaginary, paired_imaginary, 1.0) + sine_imaginary,
        )


@triton.jit
def evaluate_filter_parts(
    response: tl.tuple, axes: tl.tuple, ADJOINT: tl.constexpr, IS_TABLE: tl.constexpr
) -> tl.tuple:
    """Return the parts of the map x ↦ 2^d · real(ifftn(T · fftn(x))) at rank d, or of its adjoint."""
    parts = _gather_response(response, (), axes, IS_TABLE)[0]
    return conjugate_parts(parts, axes) if ADJOINT else parts


@triton.jit
def _scatter_moments(
    moments: tl.tuple,
    response: tl.tuple,
    outer_k: tl.tuple,
    axes: tl.tuple,
    real: tl.tuple,
    imaginary: tl.tuple,
    IS_TABLE: tl.constexpr,
) -> tl.tuple:
    """Apply the transpose of `_gather_response` to a cross spectrum, and add each frequency's moments."""
    HALF: tl.constexpr = len(real) // 2
    if HALF == 0:
        return filters.add_moments(moments, response, outer_k, (real[0], imaginary[0]), IS_TABLE)
    else:
        k, paired_k, is_dc_nyquist = axes[0]
        if IS_TABLE:  # In bin 0 of an odd axis both frequencies are DC, and the second store overwrites.
            multiplicity = tl.where(k == paired_k, 2.0, 1.0)
            real, imaginary = scale_parts(real, multiplicity), scale_parts(imaginary, multiplicity)
        sine_real, sine_imaginary = _divide_by_j(real[HALF:], imaginary[HALF:], is_dc_nyquist)
        k_real = add_scaled(real[:HALF], sine_real, 1.0)
        k_imaginary = add_scaled(imaginary[:HALF], sine_imaginary, 1.0)
        moments = _scatter_moments(moments, response, outer_k + (k,), axes[1:], k_real, k_imaginary, IS_TABLE)
        paired_real = add_scaled(real[:HALF], sine_real, -1.0)
        paired_imaginary = add_scaled(imaginary[:HALF], sine_imaginary, -1.0)
        return _scatter_moments(
            moments, response, outer_k + (paired_k,), axes[1:], paired_real, paired_imaginary, IS_TABLE
        )


@triton.jit
def compute_filter_moments(
    response: tl.tuple, axes: tl.tuple, cross_spectrum: tl.tuple, dc_term: tl.tensor, IS_TABLE: tl.constexpr
) -> tl.tuple:
    """Return the moments of `filters.add_moments`, summed over each row of the tile.

    `cross_spectrum` holds the parts of grad_v times the conjugate parts of u. `dc_term` is the contribution
    of the means, which were subtracted before the DFT.
    """
    dc_parts = (dc_term,)
    for i in tl.static_range(len(axes) - 1, -1, -1):
        k, _, is_dc_nyquist = axes[i]
        dc_parts = scale_parts(dc_parts, k == 0) + scale_parts(dc_parts, is_dc_nyquist)
    real = scale_parts(add_scaled(cross_spectrum, dc_parts, 1.0), 1 / len(cross_spectrum))
    moments = filters.init_moments(cross_spectrum[0].shape, len(axes), IS_TABLE)
    moments = _scatter_moments(moments, response, (), axes, real, (0.0,) * len(cross_spectrum), IS_TABLE)
    return [tl.sum(moment, 1) for moment in moments]
