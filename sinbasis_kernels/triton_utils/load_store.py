"""Device functions that address, load, store and multiply tiles.

Most kernels view an activation (N, C, *spatial) as a matrix with one row per position and one column per
channel. A position is a flat index over (N, *spatial), so that small planes still fill a tile.
"""

import triton
import triton.language as tl


@triton.jit
def get_block_offsets(
    block_index: tl.tensor, BLOCK_SIZE: tl.constexpr, INDEX_DTYPE: tl.constexpr
) -> tl.tensor:
    """Return the BLOCK_SIZE consecutive indices of the block `block_index`."""
    return tl.cast(block_index, INDEX_DTYPE) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)


@triton.jit
def assume_multiple_of(size: tl.tensor, VECTOR_WIDTH: tl.constexpr) -> tl.tensor:
    """Return `size`, which must be a multiple of VECTOR_WIDTH, in a form that proves this to the compiler.

    Workaround: Triton specializes integer arguments only on divisibility by 16. This gives vectorized
    accesses at sizes such as 28 or 56 too, without one compilation per size.
    """
    return size // VECTOR_WIDTH * VECTOR_WIDTH


@triton.jit
def load_block(
    matrix_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, row_count: tl.tensor, column_count: tl.tensor
) -> tl.tensor:
    """Load matrix[rows, columns] from a row-major matrix, with zeros out of bounds. The indices broadcast."""
    matrix_ptrs = matrix_ptr + rows * column_count + columns
    return tl.load(matrix_ptrs, mask=(rows < row_count) & (columns < column_count), other=0.0)


@triton.jit
def store_block(
    matrix_ptr: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
) -> None:
    """Store `values` to matrix[rows, columns] of a row-major matrix, within bounds. The indices broadcast."""
    mask = (rows < row_count) & (columns < column_count)
    tl.store(matrix_ptr + rows * column_count + columns, values.to(matrix_ptr.dtype.element_ty), mask=mask)


@triton.jit
def locate_plane(
    planes_ptr: tl.tensor, plane_index: tl.tensor, plane_size: tl.tuple, TILE: tl.constexpr
) -> tl.tuple:
    """Return the pointers and the mask of the `PlaneTile` TILE over planes[plane_index].

    The planes are contiguous, and `plane_size` is their (height, width).
    """
    rows, columns = tl.arange(0, TILE.height)[:, None], tl.arange(0, TILE.width)[None, :]
    height, width = plane_size[0], assume_multiple_of(plane_size[1], TILE.vector)
    plane_ptr = planes_ptr + tl.cast(plane_index, tl.int64) * (height * width)
    return plane_ptr + (rows * width + columns), (rows < height) & (columns < width)


@triton.jit
def _locate_tile(
    positions: tl.tensor, channels: tl.tensor, shape: tl.tuple, CHANNELS_LAST: tl.constexpr
) -> tl.tuple:
    """Return the offsets and the mask of the tile [positions, channels]. See `load_tile` for `shape`."""
    position_count, channel_count, spatial_size = shape
    if CHANNELS_LAST:
        offsets = (positions * channel_count)[:, None] + channels[None, :]
    else:
        position_offsets = positions // spatial_size * channel_count * spatial_size + positions % spatial_size
        offsets = position_offsets[:, None] + (channels.to(positions.dtype) * spatial_size)[None, :]
    return offsets, (positions < position_count)[:, None] & (channels < channel_count)[None, :]


@triton.jit
def load_tile(
    x_ptr: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    shape: tl.tuple,
    CHANNELS_LAST: tl.constexpr,
    EVICTION_POLICY: tl.constexpr = None,
) -> tl.tensor:
    """Load the tile x[positions, channels] of an activation, with zeros out of bounds.

    `shape` is (position_count, channel_count, spatial_size), where `spatial_size` is the number of positions
    in one sample.
    """
    offsets, mask = _locate_tile(positions, channels, shape, CHANNELS_LAST)
    return tl.load(x_ptr + offsets, mask=mask, other=0.0, eviction_policy=EVICTION_POLICY)


@triton.jit
def store_tile(
    x_ptr: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    shape: tl.tuple,
    CHANNELS_LAST: tl.constexpr,
    EVICTION_POLICY: tl.constexpr = None,
) -> None:
    """Store `values` to the tile x[positions, channels], within bounds. See `load_tile` for `shape`."""
    offsets, mask = _locate_tile(positions, channels, shape, CHANNELS_LAST)
    tl.store(x_ptr + offsets, values.to(x_ptr.dtype.element_ty), mask=mask, eviction_policy=EVICTION_POLICY)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to the nearest TF32 value, ties away from zero.

    Half a unit in the last place is added as a float, because an integer carry would turn NaN into zero.
    """
    sign_and_exponent = (x.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
    shifted = x + sign_and_exponent * (1 / 2048)
    return (shifted.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def multiply_tiles(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return accumulator + a · b. `accumulator` may be None.

    Workaround: `tl.dot` passes TF32 operands to the tensor cores unrounded. These truncate them, which would
    scale the product by 1 − 7e-4, so the operands are rounded first.
    The loss of accuracy is reported in https://github.com/triton-lang/triton/issues/4574.
    """
    if PRECISION == "tf32":
        a, b = _round_to_tf32(a), _round_to_tf32(b)
    return tl.dot(a, b, accumulator, input_precision=PRECISION)


@triton.jit
def add_bias(
    values: tl.tensor, bias_ptr: tl.tensor, channels: tl.tensor, channel_count: tl.tensor
) -> tl.tensor:
    """Add bias[channels] to each row of `values`, unless `bias_ptr` is None."""
    if bias_ptr is not None:
        bias_ptrs = bias_ptr + channels
        values += tl.load(bias_ptrs, mask=channels < channel_count, other=0.0).to(tl.float32)[None, :]
    return values
