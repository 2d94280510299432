"""The spectral core for 2-D planes in one kernel: DFT, filter and inverse DFT, with the spectrum on chip.

Operands are float16 for every input dtype, and a per-plane scale factor compensates for its narrow range.
float32 is split into two terms, which keep 22 significand bits. With the circular boundary, each plane's mean
is subtracted before the DFT and added back in float32: its rounding error would otherwise dominate the other
frequencies.
"""

import functools
from typing import NamedTuple, TypedDict

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.device import DeviceProperties, get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import locate_plane
from ...triton_utils.tiling import (
    PlaneTile,
    cdiv,
    get_block_size,
    get_plane_tile,
    get_plane_warp_count,
    get_vector_width,
)
from ...utils.precision import Tf32
from .. import plan
from ..params import SpectralCoreArgs, TransformConfig
from . import dft, filters, spectrum


@triton.jit
def _compute_scale(x: tl.tensor) -> tl.tensor:
    """Return the divisor that keeps the DFT of `x` below float16's maximum of 65504.

    An orthonormal transform of 128² values below 256 stays below 32768.
    """
    return tl.maximum(tl.max(tl.abs(x)), 1e-34) * (1 / 256)


@triton.jit
def _load_and_transform_height(
    tile_ptr: tl.tensor,
    mask: tl.tensor,
    area: tl.tensor,
    height_matrix: tl.tuple,
    CENTERED: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    """Load a plane x. Return the terms of height_matrix · (x − mean) / scale, then Σx, mean and scale."""
    x = tl.load(tile_ptr, mask=mask, other=0.0).to(tl.float32)
    plane_sum, scale = tl.sum(x), _compute_scale(x)
    mean = plane_sum / area if CENTERED else 0.0
    # The matrices' padding columns are zero, so the masked elements don't affect the product.
    transformed = dft.multiply_terms(height_matrix, dft.split_float16((x - mean) * (1 / scale)), None, SPLIT)
    return dft.split_float16(transformed), plane_sum, mean, scale


@triton.jit
def _transform_width(
    terms: tl.tuple, matrix_ptrs: tl.tuple, column: tl.tensor, STRIP_WIDTH: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tuple:
    """Transform `terms` along the width. Return the parts of the spectrum's strip that starts at `column`."""
    WIDTH: tl.constexpr = terms[0].shape[1]
    matrix = dft.load_matrix(matrix_ptrs, column + tl.arange(0, STRIP_WIDTH), tl.arange(0, WIDTH), WIDTH)
    return spectrum.split_into_parts(dft.multiply_terms(terms, dft.transpose_terms(matrix), None, SPLIT), 2)


@triton.jit
def _make_axes(
    fft_size: tl.tuple, column: tl.tensor, BLOCK_H: tl.constexpr, STRIP_WIDTH: tl.constexpr
) -> tl.tuple:
    """Return the height and width axes of the spectrum's strip that starts at `column`."""
    width_bins = column // 2 + tl.arange(0, STRIP_WIDTH // 2)[None, :]
    height_bins = tl.arange(0, BLOCK_H // 2)[:, None]
    return spectrum.make_axis(height_bins, fft_size[0]), spectrum.make_axis(width_bins, fft_size[1])


_SIZE_PARAMETERS = ["batch_size", "mode_count", "samples_per_program", "height", "width"]


@Kernel
@triton.jit(do_not_specialize=[*_SIZE_PARAMETERS, "has_per_sample_spacing"])
def _plane_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    u_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    x_sums_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    spacing_ptr: tl.tensor,
    u_height_matrix_ptrs: tl.tuple,
    u_width_matrix_ptrs: tl.tuple,
    v_height_matrix_ptrs: tl.tuple,
    v_width_matrix_ptrs: tl.tuple,
    batch_size: tl.tensor,
    mode_count: tl.tensor,
    samples_per_program: tl.tensor,
    has_per_sample_spacing: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    U_TILE: tl.constexpr,
    V_TILE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_W: tl.constexpr,
    STRIP_WIDTH: tl.constexpr,
    ZERO_PADDED: tl.constexpr,
    FIELD_COUNT: tl.constexpr,
    LOG_PARAMETERIZED: tl.constexpr,
    SPLIT: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """y[n, m] = real(ifft2(T[m] · fft2(x[n, m]))) + bias[m], where x is u and y is v.

    If `u_ptr` is given, this is the backward pass: x is grad_v, y is grad_u, T is replaced by its adjoint,
    `partials` receives the filter's moments, and `x_sums` receives the sum of each plane of x.

    Shapes: u is (N, M, height, width), v is its size after STRIDE, and x_sums is (N, M). U_TILE and V_TILE
    cover one plane of each, and the spectrum's tile is BLOCK_H × BLOCK_W. Without a stride, v's matrices are
    None and u's are used.

    Grid: (cdiv(N, samples_per_program) · M,). A program processes one mode. If the entire spectrum fits in
    registers (STRIP_WIDTH == BLOCK_W), it evaluates the filter and its moments once for `samples_per_program`
    consecutive samples. Otherwise it processes one sample, in strips of STRIP_WIDTH spectrum columns.
    """
    BACKWARD: tl.constexpr = u_ptr is not None
    STRIDED: tl.constexpr = v_height_matrix_ptrs is not None
    IS_TABLE: tl.constexpr = FIELD_COUNT == 0
    HAS_STRIPS: tl.constexpr = STRIP_WIDTH < BLOCK_W
    X_TILE: tl.constexpr = V_TILE if BACKWARD else U_TILE
    Y_TILE: tl.constexpr = U_TILE if BACKWARD else V_TILE
    Y_WIDTH: tl.constexpr = Y_TILE.width  # Triton 3.6 can't pass a named tuple's field to `tl.zeros`.
    pid = tl.program_id(0)
    mode_index, chunk = pid % mode_count, pid // mode_count
    fft_size, area = (height * (1 + ZERO_PADDED), width * (1 + ZERO_PADDED)), height * width
    mode = filters.load_mode(filters_ptr, mode_index, 2, FIELD_COUNT, LOG_PARAMETERIZED)
    response = filters.bind_to_grid(
        mode, fft_size, spacing_ptr, chunk * has_per_sample_spacing, partials_ptr, pid, True, IS_TABLE
    )
    u_height_matrix = dft.load_matrix(
        u_height_matrix_ptrs, tl.arange(0, BLOCK_H), tl.arange(0, U_TILE.height), U_TILE.height
    )
    u_grid = ((height, width), u_height_matrix, u_width_matrix_ptrs)
    if STRIDED:
        v_size = (tl.cdiv(height, STRIDE[0]), tl.cdiv(width, STRIDE[1]))
        v_height_matrix = dft.load_matrix(
            v_height_matrix_ptrs, tl.arange(0, BLOCK_H), tl.arange(0, V_TILE.height), V_TILE.height
        )
        v_grid = (v_size, v_height_matrix, v_width_matrix_ptrs)
    else:
        v_grid = u_grid
    x_size, x_height_matrix, x_width_matrix_ptrs = v_grid if BACKWARD else u_grid
    y_size, y_height_matrix, y_width_matrix_ptrs = u_grid if BACKWARD else v_grid
    cross_spectrum = (tl.zeros((BLOCK_H // 2, STRIP_WIDTH // 2), tl.float32),) * 4
    dc_term, dc_gain = 0.0, filters.get_dc_gain(response, 2, IS_TABLE)
    if not HAS_STRIPS:
        filter_parts = spectrum.evaluate_filter_parts(
            response, _make_axes(fft_size, 0, BLOCK_H, BLOCK_W), BACKWARD, IS_TABLE
        )

    start = chunk * samples_per_program * mode_count + mode_index
    if HAS_STRIPS:
        stop, step = start + 1, 1
    else:
        stop, step = tl.minimum(batch_size, (chunk + 1) * samples_per_program) * mode_count, mode_count
    for plane in tl.range(start, stop, step, num_stages=NUM_STAGES):
        x_tile_ptr, x_mask = locate_plane(x_ptr, plane, x_size, X_TILE)
        x_terms, x_sum, x_mean, x_scale = _load_and_transform_height(
            x_tile_ptr, x_mask, area, x_height_matrix, not (ZERO_PADDED or (BACKWARD and STRIDED)), SPLIT
        )

        if BACKWARD:  # A separate loop, so that `u_terms` and `accumulator` are never live together.
            u_tile_ptr, u_mask = locate_plane(u_ptr, plane, (height, width), U_TILE)
            u_terms, _u_sum, u_mean, u_scale = _load_and_transform_height(
                u_tile_ptr, u_mask, area, u_height_matrix, not ZERO_PADDED, SPLIT
            )
            dc_term += x_sum * u_mean
            if x_sums_ptr is not None:
                tl.store(x_sums_ptr + plane, x_sum)
            moments = filters.init_moments((BLOCK_H // 2,), 2, IS_TABLE)
            for column in tl.range(0, BLOCK_W, STRIP_WIDTH, num_stages=NUM_STAGES):
                axes = _make_axes(fft_size, column, BLOCK_H, STRIP_WIDTH)
                u_parts = _transform_width(u_terms, u_width_matrix_ptrs, column, STRIP_WIDTH, SPLIT)
                u_parts = spectrum.conjugate_parts(u_parts, axes)
                x_parts = _transform_width(x_terms, x_width_matrix_ptrs, column, STRIP_WIDTH, SPLIT)
                product = spectrum.multiply_parts(x_parts, u_parts, axes)
                if HAS_STRIPS:
                    scaled = spectrum.scale_parts(product, x_scale * u_scale)
                    axes = spectrum.match_axes_to_dot_layout(axes, product[0], IS_TABLE)
                    strip_moments = spectrum.compute_filter_moments(response, axes, scaled, dc_term, IS_TABLE)
                    moments = spectrum.add_scaled(moments, strip_moments, 1.0)
                else:
                    cross_spectrum = spectrum.add_scaled(cross_spectrum, product, x_scale * u_scale)
            if HAS_STRIPS:
                filters.store_moments(partials_ptr, pid, moments, True, IS_TABLE)

        accumulator, y_scale = tl.zeros((BLOCK_H, Y_WIDTH), tl.float32), 0.0
        for column in tl.range(0, BLOCK_W, STRIP_WIDTH, num_stages=NUM_STAGES):
            x_parts = _transform_width(x_terms, x_width_matrix_ptrs, column, STRIP_WIDTH, SPLIT)
            axes = _make_axes(fft_size, column, BLOCK_H, STRIP_WIDTH)
            if HAS_STRIPS:
                dot_axes = spectrum.match_axes_to_dot_layout(axes, x_parts[0], IS_TABLE)
                filter_parts = spectrum.evaluate_filter_parts(response, dot_axes, BACKWARD, IS_TABLE)
            filtered = spectrum.join_parts(spectrum.multiply_parts(x_parts, filter_parts, axes), 2)
            new_scale = tl.maximum(y_scale, _compute_scale(filtered))
            if HAS_STRIPS:  # Rescale the previous strips' sum, as in an online softmax.
                accumulator *= y_scale / new_scale
            y_width_matrix = dft.load_matrix(
                y_width_matrix_ptrs,
                column + tl.arange(0, STRIP_WIDTH),
                tl.arange(0, Y_WIDTH),
                Y_WIDTH,
            )
            filtered_terms = dft.split_float16(filtered * (1 / new_scale))
            accumulator = dft.multiply_terms(filtered_terms, y_width_matrix, accumulator, SPLIT)
            y_scale = new_scale
        shift = x_mean * dc_gain
        if bias_ptr is not None:
            shift += tl.load(bias_ptr + mode_index).to(tl.float32)
        y = dft.multiply_terms(
            dft.transpose_terms(y_height_matrix), dft.split_float16(accumulator), None, SPLIT
        )
        y_tile_ptr, y_mask = locate_plane(y_ptr, plane, y_size, Y_TILE)
        tl.store(y_tile_ptr, (y * (y_scale * (x_scale / 4)) + shift).to(y_ptr.dtype.element_ty), mask=y_mask)

    if BACKWARD and not HAS_STRIPS:
        fft_size = (spectrum.force_recompute(fft_size[0]), spectrum.force_recompute(fft_size[1]))
        axes = _make_axes(fft_size, 0, BLOCK_H, BLOCK_W)
        axes = spectrum.match_axes_to_dot_layout(axes, cross_spectrum[0], IS_TABLE)
        moments = spectrum.compute_filter_moments(response, axes, cross_spectrum, dc_term, IS_TABLE)
        filters.store_moments(partials_ptr, pid, moments, True, IS_TABLE)


class _TilingArguments(TypedDict):
    """The launch arguments that depend on no tensor's data or address."""

    batch_size: int
    samples_per_program: int
    height: int
    width: int
    U_TILE: PlaneTile
    V_TILE: PlaneTile
    STRIDE: tuple[int, ...]
    BLOCK_H: int
    BLOCK_W: int
    STRIP_WIDTH: int
    ZERO_PADDED: bool
    SPLIT: bool
    NUM_STAGES: int
    num_warps: int
    maxnreg: int | None


class _LaunchConfig(NamedTuple):
    chunk_count: int  # programs for each mode
    arguments: dict[str, object]  # every launch argument from `filters_ptr` onward


@functools.lru_cache(1024)
def _select_tiling(
    device_properties: DeviceProperties,
    shape: torch.Size,
    config: TransformConfig,
    is_split: bool,
    is_backward: bool,
    has_per_sample_spacing: int,
) -> tuple[list[int], _TilingArguments]:
    """Return the FFT size and the tiling for a u of `shape`."""
    batch_size, mode_count, height, width = shape
    fft_size, has_wgmma = config.get_fft_size((height, width)), device_properties.uses_wgmma
    block_h, block_w = map(get_block_size, fft_size)
    warp_count = get_plane_warp_count(block_h, block_w)

    # A strip is the largest number of spectrum columns that compiles without register spills.
    elements_per_thread = block_h * block_w // (32 * warp_count)
    operand_cost = 4 if not has_wgmma else 2 if block_h < 64 else 1  # wgmma needs 64 rows.
    register_cost = elements_per_thread * (1 + is_split) * (1 + is_backward) * operand_cost
    # Each narrow load needs its own address registers.
    max_register_cost = 32 if is_backward and block_w >= 64 and get_vector_width(width) < 8 else 64
    if elements_per_thread <= 32 and register_cost <= max_register_cost:
        strip_width = block_w
    else:
        strip_width = 32 if operand_cost == 1 and block_w >= 64 and not is_split else 16
    strip_width = device_properties.config.scale_tile(strip_width, maximum=block_w)

    samples_per_program = 1
    if strip_width == block_w and not has_per_sample_spacing:
        # Samples can share the evaluated filter, so launch a single wave of programs, at 16 warps per SM.
        wave_warp_count = device_properties.config.scale_programs(16 * device_properties.sm_count)
        samples_per_program = cdiv(batch_size * mode_count * warp_count, wave_warp_count)
    return fft_size, _TilingArguments(
        batch_size=batch_size,
        samples_per_program=samples_per_program,
        height=height,
        width=width,
        U_TILE=get_plane_tile(height, width),
        V_TILE=get_plane_tile(*config.get_output_shape(shape)[2:]),
        STRIDE=config.stride,
        BLOCK_H=block_h,
        BLOCK_W=block_w,
        STRIP_WIDTH=strip_width,
        ZERO_PADDED=config.zero_padded,
        SPLIT=is_split,
        NUM_STAGES=2 if has_wgmma else 1,
        num_warps=device_properties.config.scale_warps(warp_count),
        maxnreg=device_properties.maxnreg,
    )


def _get_launch_config(u: Tensor, core: SpectralCoreArgs, tf32: Tf32, is_backward: bool) -> _LaunchConfig:
    config, filter_arguments = core.config, filters.get_filter_arguments(core)
    is_split = plan.needs_split_operands(plan.FUSED_PLANE, u.dtype, tf32)
    fft_size, tiling = _select_tiling(
        get_device_properties(u),
        u.shape,
        config,
        is_split,
        is_backward,
        filter_arguments["has_per_sample_spacing"],
    )

    def get_matrix(axis: int, stride: int) -> dft.DftMatrix:
        group_size = 8 if axis == 0 else 1
        return dft.get_dft_matrix(fft_size[axis], u.shape[2 + axis], stride, group_size, torch.float16, u)

    is_strided = max(config.stride) > 1
    arguments = dict(
        u_height_matrix_ptrs=get_matrix(0, 1),
        v_height_matrix_ptrs=get_matrix(0, config.stride[0]) if is_strided else None,
        u_width_matrix_ptrs=get_matrix(1, 1),
        v_width_matrix_ptrs=get_matrix(1, config.stride[1]) if is_strided else None,
        **filter_arguments,
        **tiling,
    )
    return _LaunchConfig(cdiv(tiling["batch_size"], tiling["samples_per_program"]), arguments)


def forward(u: Tensor, core: SpectralCoreArgs, tf32: Tf32) -> Tensor:
    """Return v = real(ifft2(T · fft2(u))) + bias."""
    launch_config = _get_launch_config(u, core, tf32, is_backward=False)
    v = u.new_empty(core.config.get_output_shape(u.shape))
    _plane_kernel[(launch_config.chunk_count * u.shape[1],)](
        x_ptr=u,
        y_ptr=v,
        u_ptr=None,
        partials_ptr=None,
        x_sums_ptr=None,
        bias_ptr=core.bias,
        **launch_config.arguments,
    )
    return v


def backward(
    grad_v: Tensor, u: Tensor, core: SpectralCoreArgs, tf32: Tf32
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return grad_u, the partials of the filters' gradient and, with a bias, each plane's sum of `grad_v`."""
    launch_config = _get_launch_config(u, core, tf32, is_backward=True)
    chunk_count, grad_u = launch_config.chunk_count, u.new_empty(u.shape)
    partials = filters.allocate_filter_partials(core.filters, chunk_count, table_count=chunk_count)
    grad_v_sums = None if core.bias is None else u.new_empty(u.shape[:2], dtype=torch.float32)
    _plane_kernel[(chunk_count * u.shape[1],)](
        x_ptr=grad_v,
        y_ptr=grad_u,
        u_ptr=u,
        partials_ptr=partials,
        x_sums_ptr=grad_v_sums,
        bias_ptr=None,
        **launch_config.arguments,
    )
    return grad_u, partials, grad_v_sums
