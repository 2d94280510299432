"""The squash nonlinearity at the end of each routing iteration, squash(s) = s · ‖s‖ / (1 + ‖s‖²).

`routing` defines the weighted sums s and the output sums.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import get_block_offsets
from .indexing import CapsuleSizes, load_float32, locate_out_capsules


@triton.jit
def _reduce_sample_partials(
    partials_ptr: tl.tensor, batch_size: tl.tensor, chunk_count: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """Return Σ_c partials[c, n] as a tile (1, J, K), 8 chunks at a time. n is the program ID."""
    offsets, mask = locate_out_capsules(get_block_offsets(0, 8, tl.int64), 8, SIZES)  # for the tile's shape
    accumulator = tl.zeros(offsets.shape, tl.float32)
    sample_stride = SIZES.out_capsule_count * SIZES.out_dim
    for start in range(0, chunk_count, 8):
        chunks = start + get_block_offsets(0, 8, tl.int64)
        offsets, mask = locate_out_capsules(chunks * batch_size, chunk_count * batch_size, SIZES)
        accumulator += load_float32(
            partials_ptr + tl.program_id(0).to(tl.int64) * sample_stride, offsets, mask
        )
    return tl.sum(accumulator, 0, keep_dims=True)


@triton.jit
def _compute_squash_terms(weighted_sum: tl.tensor) -> tl.tuple:
    """Return the scale factor ‖s‖ / (1 + ‖s‖²), the norm ‖s‖, and 1 / (1 + ‖s‖²)."""
    squared_norm = tl.sum(weighted_sum * weighted_sum, 2, keep_dims=True)
    norm, reciprocal = tl.sqrt_rn(squared_norm), 1 / (1 + squared_norm)
    return norm * reciprocal, norm, reciprocal


@Kernel
@triton.jit(do_not_specialize=["batch_size", "chunk_count"])
def _squash_kernel(
    partials_ptr: tl.tensor,
    weighted_sum_ptr: tl.tensor,
    output_sum_ptr: tl.tensor,
    result_ptr: tl.tensor,
    batch_size: tl.tensor,
    chunk_count: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """Compute weighted_sum = Σ_c partials[c], and result = squash(weighted_sum) + output_sum.

    Shapes: partials (chunk_count, N, J, K); weighted_sum and result (N, J, K); output_sum (N, J, K) or None.
    Grid: one program per sample.
    """
    offsets, mask = locate_out_capsules(get_block_offsets(tl.program_id(0), 1, tl.int64), batch_size, SIZES)
    weighted_sum = _reduce_sample_partials(partials_ptr, batch_size, chunk_count, SIZES)
    tl.store(weighted_sum_ptr + offsets, weighted_sum, mask=mask)
    result = weighted_sum * _compute_squash_terms(weighted_sum)[0]
    if output_sum_ptr is not None:
        result += load_float32(output_sum_ptr, offsets, mask)
    tl.store(result_ptr + offsets, result.to(result_ptr.dtype.element_ty), mask=mask)


@Kernel
@triton.jit(do_not_specialize=["batch_size", "chunk_count", "iteration"])
def _squash_backward_kernel(
    partials_ptr: tl.tensor,
    weighted_sums_ptr: tl.tensor,
    output_sums_ptr: tl.tensor,
    grad_weighted_sums_ptr: tl.tensor,
    grad_outputs_ptr: tl.tensor,
    iteration: tl.tensor,
    batch_size: tl.tensor,
    chunk_count: tl.tensor,
    SIZES: tl.constexpr,
    ADD_NEXT_GRAD: tl.constexpr,
) -> None:
    """Backpropagate through the squash of iteration t = `iteration`, and recompute its output sum.

        grad_outputs[t] = Σ_c partials[c], plus grad_outputs[t + 1] if ADD_NEXT_GRAD
        grad_weighted_sums[t] = squash′(weighted_sums[t])ᵀ · grad_outputs[t]
        output_sums[t] = Σ_{r < t} squash(weighted_sums[r])

    Shapes: partials (chunk_count, N, J, K); all others (iteration_count, N, J, K).
    Grid: one program per sample.
    """
    offsets, mask = locate_out_capsules(get_block_offsets(tl.program_id(0), 1, tl.int64), batch_size, SIZES)
    iteration_stride = batch_size.to(tl.int64) * (SIZES.out_capsule_count * SIZES.out_dim)
    grad_output = _reduce_sample_partials(partials_ptr, batch_size, chunk_count, SIZES)
    if ADD_NEXT_GRAD:
        grad_output += load_float32(grad_outputs_ptr + (iteration + 1) * iteration_stride, offsets, mask)
    tl.store(grad_outputs_ptr + iteration * iteration_stride + offsets, grad_output, mask=mask)
    weighted_sum = load_float32(weighted_sums_ptr + iteration * iteration_stride, offsets, mask)
    scale, norm, reciprocal = _compute_squash_terms(weighted_sum)
    direction = weighted_sum / tl.where(norm > 0, norm, 1.0)
    grad_radial = direction * tl.sum(direction * grad_output, 2, keep_dims=True)
    grad_weighted_sum = scale * (grad_output + grad_radial * (2 * reciprocal - 1))
    tl.store(grad_weighted_sums_ptr + iteration * iteration_stride + offsets, grad_weighted_sum, mask=mask)
    output_sum = tl.zeros_like(weighted_sum)
    for earlier_iteration in range(iteration):
        weighted_sum = load_float32(weighted_sums_ptr + earlier_iteration * iteration_stride, offsets, mask)
        output_sum += weighted_sum * _compute_squash_terms(weighted_sum)[0]
    tl.store(output_sums_ptr + iteration * iteration_stride + offsets, output_sum, mask=mask)


def launch_squash(
    partials: Tensor, weighted_sum: Tensor, output_sum: Tensor | None, result: Tensor, sizes: CapsuleSizes
) -> None:
    """Fill `weighted_sum` and `result`, as `_squash_kernel` describes."""
    chunk_count, batch_size = partials.shape[:2]
    _squash_kernel[(batch_size,)](
        partials_ptr=partials,
        weighted_sum_ptr=weighted_sum,
        output_sum_ptr=output_sum,
        result_ptr=result,
        batch_size=batch_size,
        chunk_count=chunk_count,
        SIZES=sizes,
    )


def launch_squash_backward(
    partials: Tensor,
    weighted_sums: Tensor,
    output_sums: Tensor,
    grad_weighted_sums: Tensor,
    grad_outputs: Tensor,
    iteration: int,
    sizes: CapsuleSizes,
) -> None:
    """Fill the entry `iteration` of `output_sums`, `grad_weighted_sums` and `grad_outputs`."""
    chunk_count, batch_size = partials.shape[:2]
    _squash_backward_kernel[(batch_size,)](
        partials_ptr=partials,
        weighted_sums_ptr=weighted_sums,
        output_sums_ptr=output_sums,
        grad_weighted_sums_ptr=grad_weighted_sums,
        grad_outputs_ptr=grad_outputs,
        iteration=iteration,
        batch_size=batch_size,
        chunk_count=chunk_count,
        SIZES=sizes,
        # An output enters every later output sum. The last one enters none: its gradient is grad_y alone.
        ADD_NEXT_GRAD=iteration < len(weighted_sums) - 2,
    )
