"""`SinConvBlock2d`: the layer, and its choice between the fused operators and its child modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ..runtime.call_cache import cache_call_plans
from ..runtime.fallback import get_decomposition_reason, get_hook_reason, get_small_input_reason
from ..runtime.stages import record_step
from ..sine.functional import check_conv_parameters
from ..sine.layers import SinConv2d
from ..sine.params import SineParams
from ..utils.checks import check_integer, check_parameter, ensure_batch_dim, to_int_tuple
from ..utils.fx import trace_forward
from ..utils.layout import is_channels_last, to_contiguous
from ..utils.precision import apply_autocast
from . import ops
from .statistics import call_sync_norm, finalize_statistics, get_process_group

# Up to this many weights per output channel, recomputing the convolution costs less than storing its output.
MAX_FUSED_FAN_IN = 32


class SinConvBlock2d(nn.Module):
    """A sine convolution, batch norm, ReLU and max pool, fused into one layer.

    It maps (N, C_in, H, W) to (N, C_out, H // pool[0], W // pool[1]), where N is optional:

        y = pool(relu(norm(conv(x))))

    The result and the running statistics are those of the four child modules called in sequence. `norm`
    may be converted to a `SyncBatchNorm`, and the block stays fused. If a child has a hook, or is replaced
    by another kind of module, the block calls its children one by one.

    Args:
        in_channels: The number of input channels, C_in.
        out_channels: The number of output channels, C_out.
        kernel_size: The size of the convolution kernel: an integer, or (height, width).
        pool: The size and the stride of the pooling window: an integer, or (height, width).
        tunable: Whether the convolution learns `amplitude`, `frequency` and `phase`, as in `SinConv2d`.
        basis: "sin", "cos" or "identity", as in `SinConv2d`.
        device: The device of the parameters and buffers.
        dtype: The dtype of the parameters and buffers.

    Attributes:
        conv: A `SinConv2d` with "same" padding and no bias.
        norm: A `torch.nn.BatchNorm2d`.
        relu: A `torch.nn.ReLU`.
        pool: A `torch.nn.MaxPool2d`.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> block = sk.SinConvBlock2d(1, 32, kernel_size=3, pool=2)
        >>> block.norm.momentum = 0.01
        >>> block(torch.randn(8, 1, 40, 65)).shape
        torch.Size([8, 32, 20, 32])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int] = 3,
        *,
        pool: int | Sequence[int] = 2,
        tunable: bool = False,
        basis: str = "sin",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        self.conv = SinConv2d(
            check_integer("in_channels", in_channels),
            check_integer("out_channels", out_channels),
            to_int_tuple("kernel_size", kernel_size, 2),
            padding="same",
            bias=False,
            tunable=tunable,
            basis=basis,
            **factory_kwargs,
        )
        self.norm = nn.BatchNorm2d(out_channels, **factory_kwargs)
        self.relu = nn.ReLU()
        self.pool = nn.MaxPool2d(to_int_tuple("pool", pool, 2))

    def forward(self, input: Tensor) -> Tensor:
        """Apply the block. In training mode, also update the running statistics of `norm`.

        Args:
            input: (N, C_in, H, W) or (C_in, H, W).

        Returns:
            The output, (N, C_out, H // pool[0], W // pool[1]), without N if `input` has none.
        """
        if isinstance(input, Proxy):
            return trace_forward(SinConvBlock2d.forward, self, input)
        x, children = ensure_batch_dim(input, 2), (self.conv, self.norm, self.relu, self.pool)
        conv, norm, relu, pool = children
        process_group = get_process_group(norm)
        if reason := _get_modified_child_reason(*children):
            record_step("block", "torch", reason)
            y = conv(x)
            y = pool(relu(call_sync_norm(norm, y, process_group) if process_group else norm(y)))
        # Ranks that share statistics must all run the same collectives, whatever their inputs.
        elif not process_group and (reason := _get_input_fallback_reason(x, conv.raw_weight)):
            record_step("block", "torch", reason)
            # The children have no hooks. ReLU commutes with max pooling, and has fewer elements after it.
            y = torch.max_pool2d(norm.forward(conv.forward(x)), pool.kernel_size).relu()
        else:
            y = self._forward_fused(x, process_group)
        return y if x is input else y.squeeze(0)

    def _forward_fused(self, x: Tensor, process_group: Any) -> Tensor:
        conv, norm = self.conv, self.norm
        sine_params, norm_weight = conv.sine_params, norm.weight
        uses_batch_statistics = norm.training or norm.running_mean is None
        options = self.pool.kernel_size, uses_batch_statistics, process_group is not None
        if _can_fuse_convolution(conv):
            pool_input = x
            results = _convolve_and_pool(x, norm_weight, *sine_params, *options)
        else:
            pool_input = conv.forward(to_contiguous(apply_autocast(x), channels_last=True))
            results = _check_and_pool(x, norm_weight, pool_input, *options)
        pooled, mean, variance = results
        if uses_batch_statistics:
            position_count = pool_input.numel() // pool_input.shape[1]
            mean, variance = finalize_statistics(norm, position_count, mean, variance, process_group)
        else:
            mean, variance = norm.running_mean, norm.running_var
        channels_last = is_channels_last(x) or is_channels_last(sine_params.raw_weight)
        return _apply_norm_relu(pooled, mean, variance, norm_weight, norm.bias, norm.eps, channels_last)


def _get_modified_child_reason(conv: Any, norm: Any, relu: Any, pool: Any) -> str | None:
    """Return why the fused operators can't replace the child modules, or None if they can."""
    if reason := get_hook_reason(conv, norm, relu, pool):
        return reason
    is_fusable = (
        type(conv) is SinConv2d
        and type(relu) is nn.ReLU
        and type(pool) is nn.MaxPool2d
        and type(norm) in (nn.BatchNorm2d, nn.SyncBatchNorm)
        and norm.bias is not None
        and (pool.stride, pool.padding, pool.dilation) == (pool.kernel_size, 0, 1)
        and not pool.ceil_mode
    )
    return None if is_fusable else "a child module has been replaced or reconfigured"


@cache_call_plans(tensor_count=2)
def _get_input_fallback_reason(x: Tensor, raw_weight: Tensor) -> str | None:
    """Return why this input runs unfused, or None."""
    position_count, out_channels = x.numel() // x.shape[1], raw_weight.shape[0]
    # torch's modules are fast on channels-last, but there its norm loses precision above 2¹⁶ positions.
    channels_last = is_channels_last(x) or is_channels_last(raw_weight)
    element_limit = min(out_channels << 16, 1 << 23) if channels_last else 1 << 19
    return get_decomposition_reason(x) or get_small_input_reason(
        x, position_count * out_channels, element_limit
    )


def _can_fuse_convolution(conv: SinConv2d) -> bool:
    """Return whether the pooling operator also computes the convolution."""
    raw_weight = conv.raw_weight
    return (
        all([length % 2 for length in conv.kernel_size])
        and (conv.padding, conv.padding_mode, conv.dilation, conv.groups) == ("same", "zeros", (1, 1), 1)
        and conv.bias is None
        and raw_weight.numel() <= MAX_FUSED_FAN_IN * raw_weight.shape[0]
    )


def _check_pool_size(
    x: Tensor, pool_input: Tensor, pool: Any, has_statistics: bool, is_synchronized: bool
) -> tuple[int, ...]:
    """Validate the size of the block's input `x`, given the map that is pooled. Return the window's size."""
    pool_size, (batch_size, _, height, width) = to_int_tuple("pool", pool, 2), pool_input.shape
    if height < pool_size[0] or width < pool_size[1]:
        raise ValueError(
            f"x must be at least as large as the pooling window, {pool_size}; got the shape {tuple(x.shape)}"
        )
    if has_statistics and not is_synchronized and batch_size * height * width == 1:
        raise ValueError(
            "x must have more than one value per channel for batch statistics; "
            f"got the shape {tuple(x.shape)}"
        )
    return pool_size


@cache_call_plans(tensor_count=6)
def _convolve_and_pool(
    x: Tensor,
    norm_weight: Tensor,
    raw_weight: Tensor,
    amplitude: Tensor | None,
    frequency: Tensor | None,
    phase: Tensor | None,
    basis: str,
    pool: Any,
    has_statistics: bool,
    is_synchronized: bool,
) -> Any:
    check_parameter("norm.weight", norm_weight, x, raw_weight.shape[:1])
    check_conv_parameters(x, SineParams(raw_weight, amplitude, frequency, phase, basis), bias=None, groups=1)
    args = ops.ConvPoolStatsArgs(
        x=apply_autocast(x),
        raw_weight=raw_weight,
        amplitude=amplitude,
        frequency=frequency,
        phase=phase,
        basis=basis,
        norm_weight=norm_weight,
        pool_size=_check_pool_size(x, x, pool, has_statistics, is_synchronized),
        has_statistics=has_statistics,
    )
    return ops.sine_conv_max_pool_stats(args)


@cache_call_plans(tensor_count=3)
def _check_and_pool(
    x: Tensor, norm_weight: Tensor, y: Tensor, pool: Any, has_statistics: bool, is_synchronized: bool
) -> Any:
    check_parameter("norm.weight", norm_weight, x, y.shape[1:2])
    pool_size = _check_pool_size(x, y, pool, has_statistics, is_synchronized)
    return ops.max_pool_stats(
        ops.PoolStatsArgs(y=y, norm_weight=norm_weight, pool_size=pool_size, has_statistics=has_statistics)
    )


@cache_call_plans(tensor_count=5)
def _apply_norm_relu(*values: Any) -> Tensor:
    return ops.norm_relu(ops.NormReluArgs(*values))
