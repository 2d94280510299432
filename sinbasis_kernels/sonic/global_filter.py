"""`GlobalFilter2d`: GFNet's global filter layer, which runs on the SONIC kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ..runtime.call_cache import cache_call_plans
from ..utils.checks import check_float, check_integer, to_int_tuple
from ..utils.fx import trace_forward
from ..utils.precision import get_compute_dtype
from .frequency_response import TableFilterBank
from .functional import convolve_with_table


def apply_to_images(
    function: Callable[[Tensor], Tensor], x: Tensor, channel_count: int, size: Sequence[int]
) -> Tensor:
    """Apply `function` to images (N, C, H, W), or to tokens (N, H · W, C) viewed as channels-last images."""
    check_float("x", x)
    height, width = size
    if x.ndim == 3 and x.shape[1:] == (height * width, channel_count):
        return function(x.unflatten(1, size).permute(0, 3, 1, 2)).flatten(2).mT
    if x.ndim > 4 or x.shape[-3:] != (channel_count, height, width):
        raise ValueError(
            f"x must have the shape (N, {channel_count}, {height}, {width}), "
            f"or (N, {height * width}, {channel_count}) as tokens; got {tuple(x.shape)}"
        )
    return function(x)


@cache_call_plans(tensor_count=2)
def _apply_filter(x: Tensor, complex_weight: Tensor, channel_count: int, size: Sequence[int]) -> Tensor:
    table = complex_weight.permute(2, 0, 1, 3)
    return apply_to_images(lambda images: convolve_with_table(images, table), x, channel_count, size)


class GlobalFilter2d(nn.Module):
    """The global filter layer of GFNet (Rao et al., NeurIPS 2021): a learned spectrum for each channel.

    It takes images (N, C, H, W) or (C, H, W), or GFNet's tokens (N, H · W, C), and preserves the shape:

        y = irfft2(complex_weight · rfft2(x))

    Args:
        channels: The number of channels, C.
        size: The size of the input: (H, W), or one integer for both.
        device: The device of the parameter.
        dtype: The real dtype of the parameter.

    Attributes:
        complex_weight: The real and imaginary parts of the response, (H, W // 2 + 1, C, 2). Its name,
            shape and initial scale are GFNet's, so GFNet checkpoints load.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> layer = sk.GlobalFilter2d(channels=32, size=14)
        >>> layer(torch.randn(2, 32, 14, 14)).shape
        torch.Size([2, 32, 14, 14])
        >>> layer(torch.randn(2, 196, 32)).shape
        torch.Size([2, 196, 32])
    """

    def __init__(
        self,
        channels: int,
        size: int | Sequence[int],
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels, self.size = check_integer("channels", channels), to_int_tuple("size", size, 2)
        weight_shape = self.size[0], self.size[1] // 2 + 1, self.channels, 2
        self.complex_weight = nn.Parameter(torch.empty(weight_shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize `complex_weight` from a normal distribution with a standard deviation of 0.02."""
        nn.init.normal_(self.complex_weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the filter.

        Args:
            x: Images, (N, C, H, W) or (C, H, W), or tokens, (N, H · W, C).

        Returns:
            The output, with the shape of `x`, and its dtype or autocast's.
        """
        if isinstance(x, Proxy):
            return trace_forward(GlobalFilter2d.forward, self, x)
        return _apply_filter(x, self.complex_weight, self.channels, self.size)

    def frequency_response(self) -> Tensor:
        """Compute the multiplier that the layer applies to `rfft2(x)`.

        Returns:
            A complex tensor, (C, H, W // 2 + 1), whose columns at 0 and Nyquist are Hermitian.

        Example:
            >>> import sinbasis_kernels as sk
            >>> sk.GlobalFilter2d(32, 14).frequency_response().shape
            torch.Size([32, 14, 8])
        """
        return self._make_filter_bank().compute_response()

    def spatial_kernel(self) -> Tensor:
        """Compute each channel's response to an impulse at the index (H // 2, W // 2).

        Returns:
            A real tensor, (C, H, W).

        Example:
            >>> import sinbasis_kernels as sk
            >>> sk.GlobalFilter2d(32, 14).spatial_kernel().shape
            torch.Size([32, 14, 14])
        """
        return self._make_filter_bank().compute_spatial_kernel()

    def _make_filter_bank(self) -> TableFilterBank:
        table = self.complex_weight.permute(2, 0, 1, 3).to(get_compute_dtype(self.complex_weight))
        return TableFilterBank(table, self.size)

    def extra_repr(self) -> str:
        return f"{self.channels}, size={self.size}"
