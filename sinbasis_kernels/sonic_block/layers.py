"""The SONIC blocks, and their choice between the fused operator and their child modules."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ..block.statistics import call_sync_norm, finalize_statistics, get_process_group
from ..runtime.call_cache import cache_call_plans
from ..runtime.fallback import get_decomposition_reason, get_hook_reason, get_small_input_reason
from ..runtime.stages import record_step
from ..sonic.functional import Spacing, check_operands
from ..sonic.layers import Sonic1d, Sonic2d, Sonic3d, SonicNd
from ..utils.checks import check_choice, check_integer, check_parameter, ensure_batch_dim
from ..utils.fx import trace_forward
from ..utils.layout import is_channels_last, to_contiguous
from ..utils.precision import apply_autocast
from . import ops
from .shortcuts import IdentityShortcut, LinearShortcut
from .torch_impl import apply_activation

NORMS = ("group", "instance", "batch")
ACTIVATIONS = ("relu", "leaky_relu", "gelu", None)
SHORTCUTS = ("linear", "identity", None)
MIN_FUSED_CPU_ELEMENTS = 1 << 20


def _get_input_fallback_reason(x: Tensor) -> str | None:
    """Return why this input runs unfused, or None. On a CPU, the fused form makes more torch calls."""
    return get_decomposition_reason(x) or get_small_input_reason(
        x, x.numel(), MIN_FUSED_CPU_ELEMENTS, on_gpu=False
    )


@cache_call_plans(tensor_count=ops.SonicBlockArgs._fields.index("stride"))
def _check_and_run_block(*values: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Validate the fields of a `SonicBlockArgs` against each other, apply autocast, and call the operator."""
    args = ops.SonicBlockArgs(*values)
    x = args.x
    out_channels = check_operands(x, args.filters, args.in_mix, args.out_mix, args.filter_bias, x.ndim - 2)
    check_parameter("norm.weight", args.norm_weight, x, (out_channels,))
    if args.shortcut is not None:
        check_parameter("shortcut.weight", args.shortcut, x, (out_channels, x.shape[1]))
    axes = zip(x.shape[2:], args.stride, strict=True)
    area = math.prod([(length + step - 1) // step for length, step in axes])
    if not args.group_count and args.running_mean is None and x.shape[0] * area == 1:
        raise ValueError(
            "x must give more than one output per channel for batch statistics; "
            f"got the shape {tuple(x.shape)}"
        )
    return ops.sonic_block(ops.SonicBlockArgs(apply_autocast(x), *values[1:]))


class SonicBlockNd(nn.Module):
    """The base class of `SonicBlock1d`, `SonicBlock2d` and `SonicBlock3d`. The second documents it."""

    filter_class: ClassVar[type[SonicNd]]
    batch_norm_class: ClassVar[type[nn.Module]]
    norm: Any
    shortcut: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        modes: int = 16,
        norm: str = "group",
        num_groups: int | None = None,
        activation: str | None = "relu",
        shortcut: str | None = "linear",
        stride: int | Sequence[int] = 1,
        bias: bool = False,
        depthwise: bool = False,
        boundary: str = "circular",
        diffusion: bool = True,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        self.activation = check_choice("activation", activation, ACTIVATIONS)
        self.filter = self.filter_class(
            in_channels,
            out_channels,
            modes=modes,
            stride=stride,
            bias=bias,
            depthwise=depthwise,
            boundary=boundary,
            diffusion=diffusion,
            dropout=dropout,
            **factory_kwargs,
        )
        if check_choice("norm", norm, NORMS) != "group" and num_groups is not None:
            raise ValueError(f"num_groups must be None with norm={norm!r}; got {num_groups!r}")
        if norm == "batch":
            self.norm = self.batch_norm_class(out_channels, **factory_kwargs)
        else:  # torch's InstanceNorm modules compute the same, but reject an empty batch.
            default_count = out_channels if norm == "instance" else math.gcd(8, out_channels)
            group_count = default_count if num_groups is None else check_integer("num_groups", num_groups)
            if out_channels % group_count:
                raise ValueError(f"num_groups must divide out_channels, {out_channels}; got {num_groups}")
            self.norm = nn.GroupNorm(group_count, out_channels, **factory_kwargs)
        if check_choice("shortcut", shortcut, SHORTCUTS) == "linear":
            self.shortcut = LinearShortcut(in_channels, out_channels, self.filter.stride, **factory_kwargs)
        elif shortcut == "identity" and in_channels != out_channels:
            raise ValueError(
                f"shortcut='identity' requires out_channels to equal in_channels, {in_channels}; "
                f"got {out_channels}"
            )
        else:
            self.shortcut = IdentityShortcut(self.filter.stride) if shortcut else None

    def forward(self, x: Tensor, spacing: Spacing | None = None) -> Tensor:
        """Apply the block. In training mode, batch norm also updates its running statistics.

        Args:
            x: (N, C_in, *size) or (C_in, *size).
            spacing: Overrides the stored spacing of `filter` for this call: a number, one for each axis, or
                a tensor (N, d) with a row for each sample.

        Returns:
            The output, (N, C_out, *ceil(size / stride)), without N if `x` has none. It has the dtype of `x`,
            or autocast's, and is channels-last if `x` is.
        """
        if isinstance(x, Proxy):
            return trace_forward(SonicBlockNd.forward, self, x, spacing)
        x_batched = ensure_batch_dim(x, self.filter_class.rank)
        if reason := self._get_unfused_reason() or _get_input_fallback_reason(x_batched):
            record_step("SONIC block", "torch", reason)
            y = self._call_children(x_batched, spacing)
        else:
            y = self._forward_fused(x_batched, spacing)
        return y if x_batched is x else y.squeeze(0)

    def _get_unfused_reason(self) -> str | None:
        """Return why the fused operator can't replace the child modules, or None if it can."""
        layer, norm, shortcut = self.filter, self.norm, self.shortcut
        if reason := get_hook_reason(layer, norm, shortcut):
            return reason
        is_fusable = (
            type(layer) is self.filter_class
            and type(norm) in (nn.GroupNorm, self.batch_norm_class, nn.SyncBatchNorm)
            and norm.bias is not None
            and (shortcut is None or type(shortcut) in (LinearShortcut, IdentityShortcut))
            and (shortcut is None or shortcut.stride == layer.stride)
            and (type(shortcut) is not LinearShortcut or shortcut.bias is None)
        )
        if not is_fusable:
            return "a child module has been replaced or reconfigured"
        if get_process_group(norm):
            return "the ranks exchange their statistics between the filter and the norm"
        return "a depthwise filter has no out_mix to fold the norm into" if layer.depthwise else None

    def _call_children(self, x: Tensor, spacing: Spacing | None) -> Tensor:
        channels_last, x = is_channels_last(x), apply_autocast(x)
        y = self.filter(x) if spacing is None else self.filter(x, spacing)
        if (weight := getattr(self.norm, "weight", None)) is not None:
            y = y.to(torch.promote_types(y.dtype, weight.dtype))
        process_group = get_process_group(self.norm)
        y = call_sync_norm(self.norm, y, process_group) if process_group else self.norm(y)
        if self.shortcut is not None:
            y = y + self.shortcut(x)
        return to_contiguous(apply_activation(y, self.activation or "identity").to(x.dtype), channels_last)

    def _forward_fused(self, x: Tensor, spacing: Spacing | None) -> Tensor:
        layer, norm, shortcut = self.filter, self.norm, self.shortcut
        raw_modes, spacing_tensor = layer.prepare_filters(x, spacing)
        is_batch_norm = type(norm) is not nn.GroupNorm
        uses_running_statistics = is_batch_norm and not norm.training
        args = ops.SonicBlockArgs(
            x=x,
            filters=raw_modes,
            in_mix=layer.in_mix,  # type: ignore[arg-type]
            out_mix=layer.out_mix,  # type: ignore[arg-type]
            filter_bias=layer.bias,
            norm_weight=norm.weight,
            norm_bias=norm.bias,
            shortcut=shortcut.weight if type(shortcut) is LinearShortcut else None,
            spacing=spacing_tensor,
            running_mean=norm.running_mean if uses_running_statistics else None,
            running_variance=norm.running_var if uses_running_statistics else None,
            stride=layer.stride,
            zero_padded=layer.boundary == "zeros",
            group_count=0 if is_batch_norm else norm.num_groups,
            eps=norm.eps,
            activation=self.activation or "identity",
            has_shortcut=shortcut is not None,
            needs_grad=torch.is_grad_enabled(),
            needs_spacing_grad=spacing_tensor is not None and spacing_tensor.requires_grad,
            channels_last=is_channels_last(x),
        )
        y, batch_mean, batch_variance = _check_and_run_block(*args)
        if batch_mean is not None and batch_variance is not None:
            position_count = y.numel() // y.shape[1]
            finalize_statistics(norm, position_count, batch_mean, batch_variance, process_group=None)
        return y

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class SonicBlock1d(SonicBlockNd):
    """A `Sonic1d`, a norm, a shortcut and an activation, fused into one layer for signals (N, C_in, L).

    The arguments and the attributes are those of `SonicBlock2d`, with d = 1.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> block = sk.SonicBlock1d(4, 8, modes=2, norm="batch", stride=2)
        >>> block(torch.randn(2, 4, 101)).shape
        torch.Size([2, 8, 51])
    """

    filter_class, batch_norm_class = Sonic1d, nn.BatchNorm1d


class SonicBlock2d(SonicBlockNd):
    """A `Sonic2d`, a norm, a shortcut and an activation, fused into one layer for images.

    It maps (N, C_in, H, W) to (N, C_out, ceil(H / stride), ceil(W / stride)), where N is optional:

        y = activation(norm(filter(x)) + shortcut(x))

    The result and the running statistics are those of the child modules, but the output of `filter` is never
    materialized, and y keeps autocast's dtype. If a child has a hook, or is replaced by another kind of
    module, the block calls its children one by one.

    Args:
        in_channels: The number of input channels, C_in.
        out_channels: The number of output channels, C_out.
        modes: The number of filters, M. Time and memory grow with it.
        norm: "group", "instance" or "batch". Each learns a weight and a bias.
        num_groups: The number of groups of `norm="group"`. None selects gcd(8, C_out).
        activation: "relu", "leaky_relu" (with a slope of 0.01), "gelu" or None.
        shortcut: "linear" for a 1×1 convolution, "identity", which requires C_in = C_out, or None.
        stride: The subsampling step of `filter` and `shortcut`: an integer, or one for each axis.
        bias: Whether `filter` learns a bias, in addition to that of `norm`.
        depthwise: As in `Sonic2d`. A depthwise block is not fused.
        boundary: "circular", or "zeros" to zero-pad each axis to twice its length.
        diffusion: Whether the filters also smooth perpendicular to their direction.
        dropout: The probability that a training step drops a mode, for the whole batch.
        device: The device of the parameters and buffers.
        dtype: The dtype of the parameters.

    Attributes:
        filter: A `Sonic2d`.
        norm: A `torch.nn.GroupNorm`, with one channel in each group for instance norm, or a
            `torch.nn.BatchNorm2d`, which may be converted to a `SyncBatchNorm`.
        shortcut: A module, or None. If it is linear, its `weight` is (C_out, C_in), and is initialized to
            the identity if it is square.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> block = sk.SonicBlock2d(8, 16, modes=4)
        >>> x = torch.randn(2, 8, 28, 28)
        >>> unfused = (block.norm(block.filter(x)) + block.shortcut(x)).relu()
        >>> torch.allclose(block(x), unfused, atol=1e-4)
        True
    """

    filter_class, batch_norm_class = Sonic2d, nn.BatchNorm2d


class SonicBlock3d(SonicBlockNd):
    """A `Sonic3d`, a norm, a shortcut and an activation, fused into one layer for volumes (N, C_in, D, H, W).

    The arguments and the attributes are those of `SonicBlock2d`, with d = 3.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> block = sk.SonicBlock3d(4, 4, modes=2, norm="instance", shortcut="identity")
        >>> block(torch.randn(1, 4, 6, 16, 16), spacing=(3.0, 1.0, 1.0)).shape
        torch.Size([1, 4, 6, 16, 16])
    """

    filter_class, batch_norm_class = Sonic3d, nn.BatchNorm3d
