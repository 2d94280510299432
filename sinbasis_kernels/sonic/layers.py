"""The SONIC layers, and `set_spacing`."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from ..utils.checks import check_choice, check_integer, to_int_tuple
from ..utils.fx import trace_forward
from ..utils.precision import get_compute_dtype
from .frequency_response import ResolventFilterBank
from .functional import BOUNDARIES, Spacing, check_and_convolve, check_spacing, make_spacing_tensor
from .modes import Modes, sample_raw_modes, unpack_modes

_HAS_DISTRIBUTED = torch.distributed.is_available()


class SonicNd(nn.Module):
    """The base class of `Sonic1d`, `Sonic2d` and `Sonic3d`. `Sonic2d` documents the arguments."""

    rank: ClassVar[int]  # the number of spatial axes, d
    spacing: Tensor
    in_mix: nn.Parameter | None
    out_mix: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        modes: int = 16,
        stride: int | Sequence[int] = 1,
        bias: bool = True,
        depthwise: bool = False,
        boundary: str = "circular",
        diffusion: bool = True,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = check_integer("in_channels", in_channels)
        self.out_channels = check_integer("out_channels", out_channels)
        self.stride = to_int_tuple("stride", stride, self.rank)
        self.boundary = check_choice("boundary", boundary, BOUNDARIES)
        if depthwise and in_channels != out_channels:
            raise ValueError(
                f"depthwise requires out_channels to equal in_channels, {in_channels}; got {out_channels}"
            )
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1; got {dropout!r}")
        self.depthwise, self.diffusion, self.dropout = depthwise, diffusion, dropout
        mode_count = in_channels if depthwise else check_integer("modes", modes)

        def make_parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.raw_modes = make_parameter(mode_count, 4 + self.rank + bool(diffusion))
        self.register_parameter("in_mix", None if depthwise else make_parameter(mode_count, in_channels))
        self.register_parameter("out_mix", None if depthwise else make_parameter(out_channels, mode_count))
        self.register_parameter("bias", make_parameter(out_channels) if bias else None)
        self.register_buffer("spacing", torch.empty(self.rank, device=device, dtype=torch.float32))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Sample new modes, and scale the layer so that it preserves the variance of white noise.

        The spacing is reset to 1, and the bias to 0.
        """
        raw_modes = sample_raw_modes(len(self.raw_modes), self.rank, self.diffusion, self.raw_modes.device)
        # No initial filter extends beyond about 10 grid points, so this grid represents any larger one.
        fft_size = [(512, 64, 24)[self.rank - 1]] * self.rank
        filter_bank = ResolventFilterBank(raw_modes, log_parameterized=True, fft_size=fft_size, spacing=None)
        power = filter_bank.compute_response().abs().square()
        rms_gain = torch.cat([power, power[..., 1:-1]], -1).flatten(1).mean(1).sqrt()
        if self.in_mix is None or self.out_mix is None:
            raw_modes[:, 0] /= rms_gain
        else:
            # Each mode's correction of 1 / rms_gain is split equally between the two mixers.
            scale = rms_gain.rsqrt()
            self.in_mix.copy_(
                F.normalize(raw_modes.new_empty(self.in_mix.shape).normal_(), dim=1) * scale[:, None]
            )
            self.out_mix.copy_(F.normalize(raw_modes.new_empty(self.out_mix.shape).normal_(), dim=1) * scale)
        self.raw_modes.copy_(raw_modes)
        self.spacing.fill_(1)
        if self.bias is not None:
            self.bias.zero_()

    @property
    def modes(self) -> Modes:
        """The filters that `raw_modes` encodes, as `sonic_conv` takes them."""
        return unpack_modes(self.raw_modes, self.rank, raw=True)

    def frequency_response(self, size: int | Sequence[int], spacing: Spacing | None = None) -> Tensor:
        """Compute the multiplier that each mode applies to `rfftn`'s result, without the mixers.

        Args:
            size: The size of a circular grid: an integer, or one for each axis. With `boundary="zeros"`,
                the layer uses a grid of twice the input's size.
            spacing: A number, or one for each axis. None selects the stored spacing.

        Returns:
            A differentiable complex tensor, (M, *size[:-1], size[-1] // 2 + 1), as `spectral_conv` takes it.

        Example:
            >>> import sinbasis_kernels as sk
            >>> sk.Sonic2d(8, 8, modes=4).frequency_response(32).shape
            torch.Size([4, 32, 17])
        """
        return self._make_filter_bank(size, spacing).compute_response()

    def spatial_kernel(self, size: int | Sequence[int], spacing: Spacing | None = None) -> Tensor:
        """Compute each mode's response to an impulse at the index n // 2 of every axis, without the mixers.

        Args:
            size: The size of a circular grid: an integer, or one for each axis.
            spacing: A number, or one for each axis. None selects the stored spacing.

        Returns:
            A differentiable real tensor, (M, *size).

        Example:
            >>> import sinbasis_kernels as sk
            >>> sk.Sonic2d(8, 8, modes=4).spatial_kernel((24, 32)).shape
            torch.Size([4, 24, 32])
        """
        return self._make_filter_bank(size, spacing).compute_spatial_kernel()

    def _make_filter_bank(self, size: int | Sequence[int], spacing: Spacing | None) -> ResolventFilterBank:
        raw_modes = self.raw_modes.to(get_compute_dtype(self.raw_modes))
        spacing_tensor = (
            self.spacing if spacing is None else raw_modes.new_tensor(check_spacing(spacing, self.rank))
        )
        fft_size = to_int_tuple("size", size, self.rank)
        return ResolventFilterBank(
            raw_modes, log_parameterized=True, fft_size=fft_size, spacing=spacing_tensor
        )

    def forward(self, x: Tensor, spacing: Spacing | None = None) -> Tensor:
        """Apply the convolution.

        Args:
            x: (N, C_in, *size) or (C_in, *size).
            spacing: Overrides the stored spacing for this call: a number, one for each axis, or a tensor
                (N, d) with a row for each sample.

        Returns:
            The output, (N, C_out, *ceil(size / stride)), without N if `x` has none.
        """
        if isinstance(x, Proxy):
            return trace_forward(SonicNd.forward, self, x, spacing)
        raw_modes, spacing_tensor = self.prepare_filters(x, spacing)
        zero_padded, log_parameterized = self.boundary == "zeros", True
        return check_and_convolve(
            x, raw_modes, self.in_mix, self.out_mix, self.bias, spacing_tensor,
            self.stride, zero_padded, log_parameterized,
        )  # fmt: skip

    def prepare_filters(self, x: Tensor, spacing: Spacing | None) -> tuple[Tensor, Tensor | None]:
        """Return the raw modes after dropout, and the spacing, that one call on `x` uses."""
        raw_modes: Tensor = self.raw_modes
        if self.training and self.dropout > 0:
            amplitude = F.dropout(raw_modes[:, :1], self.dropout)
            raw_modes = torch.cat([amplitude, raw_modes[:, 1:]], 1)
        if spacing is None:
            return raw_modes, self._get_stored_spacing()
        return raw_modes, make_spacing_tensor(spacing, x, self.rank)

    def _get_stored_spacing(self) -> Tensor:
        """Return the `spacing` buffer, or a copy of it in distributed training.

        DDP overwrites buffers before each forward pass, so a pending backward pass needs its own copy.
        """
        is_distributed = _HAS_DISTRIBUTED and torch.distributed.is_initialized()
        return self.spacing.clone() if is_distributed and torch.is_grad_enabled() else self.spacing

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move `spacing` with the layer but keep its dtype: rounding it would shift every filter."""
        spacing = self.spacing
        super()._apply(fn, recurse)
        if self.spacing.dtype != spacing.dtype:
            self.spacing = spacing.to(self.spacing.device)
        return self

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, modes={len(self.raw_modes)}, stride={self.stride}, "
            f"bias={self.bias is not None}, depthwise={self.depthwise}, boundary={self.boundary!r}, "
            f"diffusion={self.diffusion}, dropout={self.dropout}"
        )


class Sonic1d(SonicNd):
    """A SONIC layer for signals: a global convolution with M oriented filters between two channel mixers.

    It maps (N, C_in, L) to (N, C_out, ceil(L / stride)), where N is optional. With the frequency
    responses T that `Modes` defines:

        y = real(ifft(out_mix · diag(T) · in_mix · fft(x))) + bias

    The arguments and the attributes are those of `Sonic2d`, with d = 1.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> layer = sk.Sonic1d(4, 8, modes=2, stride=2, boundary="zeros")
        >>> layer(torch.randn(2, 4, 101)).shape
        torch.Size([2, 8, 51])
    """

    rank = 1


class Sonic2d(SonicNd):
    """A SONIC layer for images: a global convolution with M oriented filters between two channel mixers.

    It maps (N, C_in, H, W) to (N, C_out, ceil(H / stride), ceil(W / stride)), where N is optional and H
    and W may differ between calls. With the frequency responses T that `Modes` defines:

        y = real(ifft2(out_mix · diag(T) · in_mix · fft2(x))) + bias

    At initialization the layer preserves the variance of white noise, but amplifies smooth input, so
    follow it with a normalization layer. SONIC is due to Moens, Beets-Tan and Pooch (ICLR 2026).

    Args:
        in_channels: The number of input channels, C_in.
        out_channels: The number of output channels, C_out.
        modes: The number of filters, M. Time and memory grow with it.
        stride: The subsampling step of the output: an integer, or one for each of the d = 2 axes.
        bias: Whether to learn a bias.
        depthwise: Whether to omit both mixers and use one filter for each channel. This ignores `modes`,
            and requires C_in = C_out.
        boundary: "circular", or "zeros" to zero-pad each axis to twice its length.
        diffusion: Whether the filters also smooth perpendicular to their direction.
        dropout: The probability that a training step drops a mode, for the whole batch.
        device: The device of the parameters and the buffer.
        dtype: The dtype of the parameters.

    Attributes:
        raw_modes: (M, 5 + d), or (M, 4 + d) without diffusion. A row holds amplitude, phase, log damping,
            frequency, the d components of the direction, and log diffusion.
        in_mix: (M, C_in), or None if `depthwise`.
        out_mix: (C_out, M), or None if `depthwise`.
        bias: (C_out,), or None.
        spacing: A float32 buffer, (d,), with the distance between grid points. See `set_spacing`.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> layer = sk.Sonic2d(8, 16, modes=4)
        >>> layer(torch.randn(2, 8, 28, 28)).shape
        torch.Size([2, 16, 28, 28])
        >>> layer(torch.randn(2, 8, 56, 56), spacing=0.5).shape  # the same filters at twice the resolution
        torch.Size([2, 16, 56, 56])
    """

    rank = 2


class Sonic3d(SonicNd):
    """A SONIC layer for volumes: a global convolution with M oriented filters between two channel mixers.

    It maps (N, C_in, D, H, W) to (N, C_out, *ceil((D, H, W) / stride)), where N is optional. With the
    frequency responses T that `Modes` defines:

        y = real(ifftn(out_mix · diag(T) · in_mix · fftn(x))) + bias

    The arguments and the attributes are those of `Sonic2d`, with d = 3.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> layer = sk.Sonic3d(4, 4, depthwise=True)
        >>> layer(torch.randn(1, 4, 6, 16, 16), spacing=(3.0, 1.0, 1.0)).shape
        torch.Size([1, 4, 6, 16, 16])
    """

    rank = 3


def set_spacing(model: nn.Module, spacing: Spacing) -> None:
    """Set the grid spacing of every SONIC layer in a model, in place.

    A layer evaluates its filters at the following angular frequencies, on an axis of length n:

        ω = 2π · fftfreq(n, spacing)

    The spacing is a buffer, so the state dict saves it. A new value causes no recompilation.

    Args:
        model: A SONIC layer, or a module that contains at least one.
        spacing: The distance between grid points, where 1 is the grid that the layers were initialized
            for: a positive number, or one for each axis.

    Raises:
        ValueError: If `model` has no SONIC layer, or `spacing` is invalid for one. No layer is changed.

    Example:
        >>> import sinbasis_kernels as sk
        >>> layer = sk.Sonic2d(4, 4, modes=2)
        >>> sk.set_spacing(layer, (0.5, 2.0))
        >>> layer.spacing.tolist()
        [0.5, 2.0]
    """
    layers = [layer for layer in model.modules() if isinstance(layer, SonicNd)]
    if not layers:
        raise ValueError(f"model must contain a SONIC layer; got a {type(model).__name__} with none")
    # Validate for all layers before modifying any.
    layer_spacings = [check_spacing(spacing, layer.rank) for layer in layers]
    for layer, layer_spacing in zip(layers, layer_spacings, strict=True):
        layer.spacing.copy_(torch.tensor(layer_spacing, dtype=torch.float32))
