"""Dynamic routing with the votes only in registers: each launch recomputes them from x and the weight.

The vote of the input capsule i for the output capsule j is û[i, j] = weight[j, i] · x[i]. Iteration t is:

    output_sum[t] = Σ_{r < t} output[r]
    coupling[i, j] = softmax_j(û[i, j] · output_sum[t][j])
    weighted_sum[t][j] = Σ_i coupling[i, j] · û[i, j]
    output[t] = squash(weighted_sum[t])

So an iteration needs only its output sum, and the backward pass only the weighted sums. `indexing` defines
the shapes N, I, D, J and K.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.backends import BackendError
from ...triton_utils.device import MAX_REGISTERS, get_device_properties
from ...triton_utils.launch import Kernel
from ...triton_utils.load_store import get_block_offsets, multiply_tiles
from ...triton_utils.tiling import cdiv, get_block_size, get_chunk_count, get_dot_precision
from ...utils.precision import Tf32
from .indexing import (
    CapsuleSizes,
    load_float32,
    locate_in_capsule,
    locate_out_capsules,
    locate_vote_matrices,
)
from .squash import launch_squash, launch_squash_backward

BLOCK_M = tl.constexpr(16)  # samples per tile
MAX_WEIGHT_TILE_SIZE = 8192  # elements in the padded vote matrices of one input capsule


@triton.jit
def _compute_votes(x: tl.tensor, weight: tl.tensor, template: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Return x · weightᵀ, reshaped to the shape (BLOCK_M, J, K) of the tile `template`."""
    # Workaround: Triton 3.6 can't pass a constexpr NamedTuple's field directly to a device function.
    PRECISION: tl.constexpr = SIZES.precision
    return tl.reshape(multiply_tiles(x, tl.trans(weight), None, PRECISION), template.shape)


@triton.jit
def _compute_coupling(votes: tl.tensor, output_sum: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Return the coupling coefficients (BLOCK_M, J, 1): the softmax over J of votes · output_sum."""
    mask = (get_block_offsets(0, SIZES.block_j, tl.int32) < SIZES.out_capsule_count)[None, :, None]
    logits = tl.where(mask, tl.sum(votes * output_sum, 2, keep_dims=True), -float("inf"))
    exponentials = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    return exponentials / tl.sum(exponentials, 1, keep_dims=True)


@triton.jit
def _compute_grad_logits(votes: tl.tensor, coupling: tl.tensor, grad_weighted_sum: tl.tensor) -> tl.tensor:
    """Backpropagate `grad_weighted_sum` through the coupling coefficients and their softmax."""
    grad_coupling = tl.sum(votes * grad_weighted_sum, 2, keep_dims=True)
    return coupling * (grad_coupling - tl.sum(coupling * grad_coupling, 1, keep_dims=True))


@Kernel
@triton.jit(do_not_specialize=["batch_size", "chunk_count"])
def _routing_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    output_sum_ptr: tl.tensor,
    grad_weighted_sum_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    batch_size: tl.tensor,
    in_capsule_count: tl.tensor,
    chunk_count: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """Compute partials of one iteration's weighted sum or, given its gradient, of the output sum's gradient.

        weighted_sum[j] = Σ_i coupling[i, j] · û[i, j]
        grad_output_sum[j] = Σ_i grad_logits[i, j] · û[i, j]

    In the first iteration `output_sum_ptr` is None, and the coupling is uniform.

    Shapes: x (N, I, D); weight (J · K, I, D); output_sum and grad_weighted_sum (N, J, K) or None; partials
        (chunk_count, N, J, K).
    Grid: chunk_count · block_count programs. Each takes a block of BLOCK_M samples, and every
        `chunk_count`-th input capsule.
    """
    chunk_index = tl.program_id(0) % chunk_count
    samples = get_block_offsets(tl.program_id(0) // chunk_count, BLOCK_M, tl.int64)
    offsets, mask = locate_out_capsules(samples, batch_size, SIZES)
    accumulator = tl.zeros(offsets.shape, tl.float32)
    if output_sum_ptr is not None:
        output_sum = load_float32(output_sum_ptr, offsets, mask)
    if grad_weighted_sum_ptr is not None:
        grad_weighted_sum = load_float32(grad_weighted_sum_ptr, offsets, mask)
    for i in range(chunk_index, in_capsule_count, chunk_count):
        x_offsets, x_mask = locate_in_capsule(samples, i, batch_size, in_capsule_count, SIZES)
        weight_offsets, weight_mask = locate_vote_matrices(i, in_capsule_count, SIZES)
        x = load_float32(x_ptr, x_offsets, x_mask)
        weight = load_float32(weight_ptr, weight_offsets, weight_mask)
        votes = _compute_votes(x, weight, accumulator, SIZES)
        if output_sum_ptr is None:
            accumulator += votes * (1 / SIZES.out_capsule_count)
        elif grad_weighted_sum_ptr is None:
            accumulator += votes * _compute_coupling(votes, output_sum, SIZES)
        else:
            coupling = _compute_coupling(votes, output_sum, SIZES)
            accumulator += votes * _compute_grad_logits(votes, coupling, grad_weighted_sum)
    chunk_ptr = partials_ptr + chunk_index.to(tl.int64) * batch_size * (
        SIZES.out_capsule_count * SIZES.out_dim
    )
    tl.store(chunk_ptr + offsets, accumulator, mask=mask)


@Kernel
@triton.jit(do_not_specialize=["batch_size", "iteration_count"])
def _votes_backward_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    output_sums_ptr: tl.tensor,
    grad_weighted_sums_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    batch_size: tl.tensor,
    in_capsule_count: tl.tensor,
    iteration_count: tl.tensor,
    SIZES: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    """Sum the gradient of the votes over all iterations, and backpropagate it to x and the weight.

        grad_û = Σ_t coupling[t] · grad_weighted_sums[t] + grad_logits[t] · output_sums[t]
        grad_x[:, i] = grad_û · weight[:, i]
        grad_weight[:, i] = grad_ûᵀ · x[:, i]

    Shapes: x and grad_x (N, I, D); weight and grad_weight (J · K, I, D); output_sums and grad_weighted_sums
        (iteration_count, N, J, K).
    Grid: one program per input capsule i, which loops over blocks of BLOCK_M samples.
    """
    PRECISION: tl.constexpr = SIZES.precision  # Workaround for Triton 3.6: see `_compute_votes`.
    i = tl.program_id(0)
    iteration_stride = batch_size.to(tl.int64) * (SIZES.out_capsule_count * SIZES.out_dim)
    weight_offsets, weight_mask = locate_vote_matrices(i, in_capsule_count, SIZES)
    weight = load_float32(weight_ptr, weight_offsets, weight_mask)
    # grad_x is a small product with a long reduction axis. Every warp would repeat it, so that axis is split.
    split_weight = tl.reshape(weight, (SPLIT_K, weight.shape[0] // SPLIT_K, weight.shape[1]))
    grad_weight_transposed = tl.trans(tl.zeros_like(weight))
    for block_index in range(tl.cdiv(batch_size, BLOCK_M)):
        samples = get_block_offsets(block_index, BLOCK_M, tl.int64)
        offsets, mask = locate_out_capsules(samples, batch_size, SIZES)
        x_offsets, x_mask = locate_in_capsule(samples, i, batch_size, in_capsule_count, SIZES)
        x = load_float32(x_ptr, x_offsets, x_mask)
        grad_votes = load_float32(grad_weighted_sums_ptr, offsets, mask) * (1 / SIZES.out_capsule_count)
        votes = _compute_votes(x, weight, grad_votes, SIZES)
        for iteration in range(1, iteration_count):
            output_sum = load_float32(output_sums_ptr + iteration * iteration_stride, offsets, mask)
            grad_weighted_sum = load_float32(
                grad_weighted_sums_ptr + iteration * iteration_stride, offsets, mask
            )
            coupling = _compute_coupling(votes, output_sum, SIZES)
            grad_votes += (
                coupling * grad_weighted_sum
                + _compute_grad_logits(votes, coupling, grad_weighted_sum) * output_sum
            )
        flat_grad_votes = tl.reshape(grad_votes, (BLOCK_M, weight.shape[0]))
        split_grad_votes = tl.trans(
            tl.reshape(grad_votes, (BLOCK_M, SPLIT_K, weight.shape[0] // SPLIT_K)), 1, 0, 2
        )
        grad_x = tl.sum(multiply_tiles(split_grad_votes, split_weight, None, PRECISION), 0)
        tl.store(grad_x_ptr + x_offsets, grad_x.to(grad_x_ptr.dtype.element_ty), mask=x_mask)
        grad_weight_transposed = multiply_tiles(
            tl.trans(x), flat_grad_votes, grad_weight_transposed, PRECISION
        )
    tl.store(grad_weight_ptr + weight_offsets, tl.trans(grad_weight_transposed), mask=weight_mask)


class _RoutingLauncher:
    """The launch configuration and the buffer of partials that all iterations on `x` and `weight` share."""

    def __init__(self, x: Tensor, weight: Tensor, out_capsule_count: int, tf32: Tf32) -> None:
        device_properties = get_device_properties(x)
        batch_size, in_capsule_count, in_dim = x.shape
        out_dim = len(weight) // out_capsule_count
        block_j, block_d = triton.next_power_of_2(out_capsule_count), get_block_size(in_dim)
        padded_row_count = get_block_size(block_j * out_dim)
        if padded_row_count * block_d > MAX_WEIGHT_TILE_SIZE:
            raise BackendError(
                f"the kernels support an out_capsules · out_dim · in_dim of up to {MAX_WEIGHT_TILE_SIZE}, "
                "with each factor rounded up to a power of two and in_dim to at least 16; "
                f"got out_capsules={out_capsule_count}, out_dim={out_dim} and in_dim={in_dim}"
            )
        self.sizes = CapsuleSizes(
            out_capsule_count=out_capsule_count,
            out_dim=out_dim,
            in_dim=in_dim,
            block_j=block_j,
            block_k=padded_row_count // block_j,
            block_d=block_d,
            precision=get_dot_precision(weight, tf32),
        )
        self.block_count = cdiv(batch_size, BLOCK_M.value)
        self.chunk_count = get_chunk_count(
            device_properties, in_capsule_count, self.block_count, programs_per_sm=2
        )
        self.partials = x.new_empty(
            (self.chunk_count, batch_size, out_capsule_count, out_dim), dtype=torch.float32
        )
        self.split_k = min(8, padded_row_count // 16)
        self.shared_arguments: dict[str, Any] = dict(
            x_ptr=x,
            weight_ptr=weight,
            batch_size=batch_size,
            in_capsule_count=in_capsule_count,
            SIZES=self.sizes,
            num_warps=device_properties.config.scale_warps(8 if padded_row_count > 128 else 4),
            maxnreg=MAX_REGISTERS,
        )

    def compute_partials(self, output_sum: Tensor | None, grad_weighted_sum: Tensor | None = None) -> Tensor:
        """Launch `_routing_kernel`, and return its partials. The next call overwrites them."""
        _routing_kernel[(self.chunk_count * self.block_count,)](
            **self.shared_arguments,
            output_sum_ptr=output_sum,
            grad_weighted_sum_ptr=grad_weighted_sum,
            partials_ptr=self.partials,
            chunk_count=self.chunk_count,
            num_stages=2,
        )
        return self.partials


def forward(
    x: Tensor, weight: Tensor, out_capsule_count: int, iteration_count: int, tf32: Tf32
) -> tuple[Tensor, Tensor]:
    """Return the output capsules (N, J, K), and the weighted sums (iteration_count, N, J, K) for backward."""
    launcher = _RoutingLauncher(x, weight, out_capsule_count, tf32)
    weighted_sums = launcher.partials.new_empty((iteration_count, *launcher.partials.shape[1:]))
    result = None  # the next iteration's output sum in float32, and finally the output in x's dtype
    for iteration, weighted_sum in enumerate(weighted_sums):
        partials, is_last = launcher.compute_partials(output_sum=result), iteration == iteration_count - 1
        output_sum = None if is_last else result
        result = (x if is_last else weighted_sum).new_empty(weighted_sum.shape)
        launch_squash(partials, weighted_sum, output_sum, result, launcher.sizes)
    assert result is not None
    return result, weighted_sums


def backward(
    grad_y: Tensor, weighted_sums: Tensor, x: Tensor, weight: Tensor, tf32: Tf32
) -> tuple[Tensor, Tensor]:
    """Compute the gradients of `x` and `weight`."""
    iteration_count, _, out_capsule_count, _ = weighted_sums.shape
    launcher = _RoutingLauncher(x, weight, out_capsule_count, tf32)
    output_sums, grad_weighted_sums, grad_outputs = (torch.empty_like(weighted_sums) for _ in range(3))
    partials = grad_y[None]
    for iteration in reversed(range(iteration_count)):
        launch_squash_backward(
            partials, weighted_sums, output_sums, grad_weighted_sums, grad_outputs, iteration, launcher.sizes
        )
        if iteration > 0:
            partials = launcher.compute_partials(output_sums[iteration], grad_weighted_sums[iteration])
    grad_x, grad_weight = torch.empty_like(x), torch.empty_like(weight)
    _votes_backward_kernel[(x.shape[1],)](
        **launcher.shared_arguments,
        output_sums_ptr=output_sums,
        grad_weighted_sums_ptr=grad_weighted_sums,
        grad_x_ptr=grad_x,
        grad_weight_ptr=grad_weight,
        iteration_count=iteration_count,
        SPLIT_K=launcher.split_k,
        num_stages=1,
    )
    return grad_x, grad_weight
