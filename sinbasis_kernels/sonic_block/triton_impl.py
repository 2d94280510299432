"""The SONIC block's stages as sequences of Triton launches. `torch_impl` documents each function."""

import math

from torch import Tensor

from ..triton_utils.device import get_device_properties
from ..utils.precision import Tf32
from .kernels import folding, folding_backward
from .kernels.affine import Term, apply_affine_map
from .kernels.products import sum_products
from .kernels.shift import estimate_shift
from .params import FoldedNorm, NormGradients, NormParams, OffsetParams, OutputConfig, allocate_mask


def mix_input(
    x: Tensor, in_mix: Tensor, has_shift: bool, channels_last: bool, tf32: Tf32
) -> tuple[Tensor, Tensor | None]:
    shift = estimate_shift(x, channels_last) if has_shift else None
    return apply_affine_map(Term(x, in_mix, channels_last, shift=shift), Term(), tf32), shift


def fold_norm(
    v: Tensor, shift: Tensor | None, offset_params: OffsetParams, norm: NormParams, tf32: Tf32
) -> tuple[FoldedNorm, Tensor | None, Tensor | None]:
    get_device_properties(v)
    center = sums = None
    if norm.running_mean is None:
        center = estimate_shift(v, channels_last=False)
        sums = sum_products(Term(v, shift=center), v, "identity", tf32)
    return folding.fold_norm(v, sums, center, shift, offset_params, norm)


def compute_output(
    v: Tensor,
    x: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    out_mix: Tensor,
    shortcut: Tensor | None,
    config: OutputConfig,
    has_mask: bool,
    tf32: Tf32,
) -> tuple[Tensor, Tensor | None]:
    mask = allocate_mask(v, (*scale.shape, *v.shape[2:]), config.channels_last) if has_mask else None
    terms = Term(v, out_mix, scale=scale), Term(x, shortcut, config.channels_last)
    return apply_affine_map(*terms, tf32, bias=bias, y_mask=mask, **config._asdict()), mask


def activation_backward(
    grad: Tensor,
    v: Tensor,
    x: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    out_mix: Tensor,
    shortcut: Tensor | None,
    config: OutputConfig,
    tf32: Tf32,
) -> Tensor:
    terms = Term(v, out_mix, scale=scale), Term(x, shortcut, config.channels_last)
    return apply_affine_map(*terms, tf32, bias=bias, grad=grad, **config._asdict())


def norm_backward(
    grad: Tensor,
    mask: Tensor | None,
    v: Tensor,
    folded: FoldedNorm,
    norm: NormParams,
    config: OutputConfig,
    tf32: Tf32,
) -> tuple[Tensor, NormGradients]:
    g = Term(grad, norm.out_mix, config.channels_last, scale=folded.scale, mask=mask)
    sums = sum_products(g, v, config.activation, tf32)
    matrix, bias, gradients = folding_backward.fold_norm_backward(sums, folded, norm, math.prod(v.shape[2:]))
    grad_v = apply_affine_map(
        Term(v, matrix), g, tf32, bias=bias, activation=config.activation, is_backward=True
    )
    return grad_v, gradients
