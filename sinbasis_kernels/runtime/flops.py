"""What `FlopCounterMode` counts for the registered ops.

As for torch's own ops, a multiply-add costs 2 and pointwise work nothing, so the count is the plain layer's,
whatever a kernel recomputes. A real FFT of n samples costs 2.5 · n · log₂ n.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import register_flop_formula

from ..utils.torch_internals import get_argument_names

Shape = torch.Size
ShapeArgs = SimpleNamespace  # an op's arguments by name, with a shape in place of each tensor


class FlopCounts(NamedTuple):
    input_product: int  # the product that reads x. Backward repeats it for the weight, and for x if needed.
    other_products: int = 0  # Backward does these twice.
    transform: int = 0  # one FFT of every plane. Forward does 2, and backward 3.


def _count_sine_layer(output_shape: Shape, args: ShapeArgs) -> FlopCounts:
    return FlopCounts(2 * math.prod(output_shape) * math.prod(args.raw_weight[1:]))


def _count_block(output_shape: Shape, args: ShapeArgs) -> FlopCounts:
    return FlopCounts(2 * args.x[0] * math.prod(args.x[2:]) * math.prod(args.raw_weight))


def _count_routing(output_shape: Shape, args: ShapeArgs) -> FlopCounts:
    routing_flops = 2 * (2 * args.iterations - 1) * math.prod(output_shape) * args.x[1]
    return FlopCounts(2 * args.x[0] * math.prod(args.weight), routing_flops)


def _count_sonic(output_shape: Shape, args: ShapeArgs) -> FlopCounts:
    mode_count = args.filters[0]
    fft_size = math.prod([(2 if args.zero_padded else 1) * int(n) for n in args.x[2:]])
    return FlopCounts(
        input_product=0 if args.in_mix is None else 2 * math.prod(args.x) * mode_count,
        other_products=0 if args.out_mix is None else 2 * math.prod(output_shape) * mode_count,
        transform=args.x[0] * mode_count * round(2.5 * fft_size * math.log2(fft_size)),
    )


def _count_sonic_block(output_shape: Shape, args: ShapeArgs) -> FlopCounts:
    counts = _count_sonic(output_shape, args)
    shortcut_flops = 0 if args.shortcut is None else 2 * math.prod(output_shape) * args.x[1]
    return counts._replace(input_product=counts.input_product + shortcut_flops)


def _name_arguments(op: Any, values: tuple[Any, ...]) -> ShapeArgs:
    return ShapeArgs(**dict(zip(get_argument_names(op.default), values, strict=True)))


def _register_formulas(name: str, count_flops: Callable[[Shape, ShapeArgs], FlopCounts]) -> None:
    forward_op, backward_op = (
        getattr(torch.ops.sinbasis, name),
        getattr(torch.ops.sinbasis, f"{name}_backward"),
    )

    @register_flop_formula(forward_op)
    def count_forward(*values: Any, out_shape: Any) -> int:
        output_shape = out_shape if isinstance(out_shape, Shape) else out_shape[0]
        counts = count_flops(output_shape, _name_arguments(forward_op, values))
        return counts.input_product + counts.other_products + 2 * counts.transform

    @register_flop_formula(backward_op)
    def count_backward(*values: Any, out_shape: Any) -> int:
        args = _name_arguments(backward_op, values)
        counts = count_flops(args.grad, args)
        return (
            (1 + args.needs_input_grad) * counts.input_product
            + 2 * counts.other_products
            + 3 * counts.transform
        )


def register_flop_formulas() -> None:
    """Register a formula for each op that multiplies matrices."""
    _register_formulas("sine_conv", _count_sine_layer)
    _register_formulas("sine_linear", _count_sine_layer)
    _register_formulas("sine_conv_max_pool_stats", _count_block)
    _register_formulas("route_capsules", _count_routing)
    _register_formulas("sonic_conv", _count_sonic)
    _register_formulas("sonic_block", _count_sonic_block)
