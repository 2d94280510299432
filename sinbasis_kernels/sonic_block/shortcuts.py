"""The 1×1 convolution, and the modules that serve as a SONIC block's shortcut."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..utils.precision import is_autocast_enabled


def _subsample(x: Tensor, stride: tuple[int, ...]) -> Tensor:
    slices = [slice(None, None, step) for step in (1, 1, *stride)]
    return x[tuple(slices)] if max(stride) > 1 else x


class PointwiseConv(nn.Linear):
    """A 1×1 convolution over 1, 2 or 3 axes. On a CPU it is a batched matmul, several times faster."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu:
            kernel = self.weight.view(*self.weight.shape, *[1] * (input.ndim - 2))
            return (F.conv1d, F.conv2d, F.conv3d)[input.ndim - 3](input, kernel, self.bias)
        operands = self.weight.expand(input.shape[0], -1, -1), input.flatten(2)
        y = torch.bmm(*operands) if self.bias is None else torch.baddbmm(self.bias[:, None], *operands)
        return y.unflatten(2, input.shape[2:])


class LinearShortcut(PointwiseConv):
    """A strided 1×1 convolution without a bias. A square weight is initialized to the identity."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: tuple[int, ...], **factory_kwargs: Any
    ) -> None:
        super().__init__(in_channels, out_channels, bias=False, **factory_kwargs)
        self.stride = stride

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.in_features == self.out_features:
            nn.init.eye_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        x = _subsample(input, self.stride)
        return super().forward(x if is_autocast_enabled(x) else x.to(self.weight.dtype))


class IdentityShortcut(nn.Module):
    """Keeps every s-th position of each axis, for the strides s."""

    def __init__(self, stride: tuple[int, ...]) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, input: Tensor) -> Tensor:
        return _subsample(input, self.stride)
