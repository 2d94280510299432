"""The sine layers, which subclass the corresponding `torch.nn` layers."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from ..utils.checks import check_choice
from ..utils.fx import trace_forward
from ..utils.layout import is_channels_last
from ..utils.precision import get_compute_dtype
from . import torch_impl
from .functional import check_and_convolve, check_and_multiply
from .params import BASES, TUNABLE_PARAMETER_NAMES, SineParams
from .readonly import WRITE_ERROR_MESSAGE, ReadOnlyTensor, make_read_only


class SineLayer(nn.Module):
    """A mixin that reparameterizes a base layer's weight as a sine of `raw_weight`.

    For each row p of the weight:

        W̃[p] = amplitude[p] · basis(frequency[p] · raw_weight[p] + phase[p])

    List it before the base layer among the base classes. `weight` evaluates to W̃ and is read-only. Its
    initial value is the weight that the base layer has with the same seed.

    Args:
        *args: The base layer's positional arguments.
        tunable: Whether to learn `amplitude`, `frequency` and `phase`. Otherwise they are None.
        basis: "sin", "cos", or "identity", an experimental control without the sine.
        **kwargs: The base layer's keyword arguments.
    """

    raw_weight: nn.Parameter
    amplitude: nn.Parameter | None
    frequency: nn.Parameter | None
    phase: nn.Parameter | None

    def __init__(self, *args: Any, tunable: bool = False, basis: str = "sin", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._parametrize_weight(tunable, check_choice("basis", basis, BASES))

    def _parametrize_weight(self, tunable: bool, basis: str, amplitude: Tensor | None = None) -> None:
        """Replace the base layer's `weight` with sine parameters that evaluate to the same values."""
        weight = self._parameters["weight"]
        assert weight is not None

        def make_parameter(tensor: Tensor) -> nn.Parameter:
            return nn.Parameter(tensor, weight.requires_grad)

        self._replace_parameter("weight", "raw_weight", make_parameter(weight.detach().clone()))
        self.tunable, self.basis = tunable, basis
        for name in TUNABLE_PARAMETER_NAMES:
            self.register_parameter(name, make_parameter(weight.new_empty(len(weight))) if tunable else None)
        self._invert_basis(amplitude)

    def _remove_parametrization(self) -> None:
        """Undo `_parametrize_weight`: store the current effective weight as the parameter `weight`."""
        requires_grad = any(
            parameter is not None and parameter.requires_grad for parameter in self.sine_params.tensors
        )
        weight = nn.Parameter(self.weight.detach().clone(), requires_grad)
        self._replace_parameter("raw_weight", "weight", weight)
        for name in (*TUNABLE_PARAMETER_NAMES, "tunable", "basis"):
            delattr(self, name)

    def _replace_parameter(self, old_name: str, new_name: str, new_parameter: nn.Parameter) -> None:
        """Replace a parameter at the same index, which preserves torch's order: weight, then bias."""
        items = [
            (new_name, new_parameter) if name == old_name else (name, parameter)
            for name, parameter in self._parameters.items()
        ]
        self._parameters.clear()
        self._parameters.update(items)

    def reset_parameters(self) -> None:
        """Reinitialize the parameters, so that the effective weight has the base layer's distribution."""
        reset_base_parameters = super().reset_parameters.__func__  # type: ignore[misc]
        if "basis" not in self.__dict__:  # The base class's constructor is initializing its own `weight`.
            return reset_base_parameters(self)
        reset_base_parameters(SimpleNamespace(weight=self.raw_weight, bias=self._parameters.get("bias")))
        self._invert_basis()

    @torch.no_grad()
    def _invert_basis(self, amplitude: Tensor | None = None) -> None:
        """Given an effective weight in `raw_weight`, set the parameters to values that evaluate to it."""
        for parameter, initial_value in ((self.amplitude, 1), (self.frequency, 1), (self.phase, 0)):
            if parameter is not None:
                parameter.fill_(initial_value)
        weight = self.raw_weight.to(get_compute_dtype(self.raw_weight))
        if amplitude is not None and self.amplitude is not None:
            weight = weight / torch_impl.broadcast_per_row(self.amplitude.copy_(amplitude), weight)
        self.raw_weight.copy_(
            weight.asin() if self.basis == "sin" else weight.acos() if self.basis == "cos" else weight
        )

    @property
    def sine_params(self) -> SineParams:
        """The parameters and the basis that define the effective weight."""
        return SineParams(self.raw_weight, self.amplitude, self.frequency, self.phase, self.basis)

    def _compute_read_only_weight(self) -> Tensor:
        """The effective weight W̃, which is read-only."""
        if "basis" not in self.__dict__:  # `nn.Module.__getattr__` then finds the base layer's parameter.
            raise AttributeError("weight")
        raw_weight = self.raw_weight
        weight = torch_impl.compute_weight(self.sine_params, raw_weight.dtype, is_channels_last(raw_weight))
        return make_read_only(weight)

    weight: Any = property(_compute_read_only_weight)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and "basis" in self.__dict__:
            raise RuntimeError(WRITE_ERROR_MESSAGE)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if isinstance(param, ReadOnlyTensor):  # Pruning registers `weight` again under another name.
            raise RuntimeError(WRITE_ERROR_MESSAGE)
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, tunable={self.tunable}, basis={self.basis!r}"


class SinConvNd(SineLayer, nn.modules.conv._ConvNd):
    """The base class of `SinConv1d`, `SinConv2d` and `SinConv3d`."""

    def apply_padding_mode(self, x: Tensor) -> tuple[Tensor, tuple[int, ...] | str]:
        """Apply a `padding_mode` other than "zeros". Return `x` and the convolution's `padding` argument."""
        if self.padding_mode == "zeros":
            return x, self.padding
        return F.pad(x, self._reversed_padding_repeated_twice, self.padding_mode), "valid"

    def forward(self, input: Tensor) -> Tensor:
        """Apply the convolution.

        Args:
            input: (N, C_in, *size) or (C_in, *size).

        Returns:
            The output, (N, C_out, *output_size), without N if `input` has none.
        """
        if isinstance(input, Proxy):
            return trace_forward(SinConvNd.forward, self, input)
        input, padding = self.apply_padding_mode(input)
        return check_and_convolve(
            input, self.raw_weight, self.bias, self.amplitude, self.frequency, self.phase, self.basis,
            self.stride, padding, self.dilation, self.groups,
        )  # fmt: skip


class SinConv1d(SinConvNd, nn.Conv1d):
    """A `torch.nn.Conv1d` whose effective weight is a sine of the stored parameter.

    It maps (N, C_in, L) to (N, C_out, L_out), where N is optional. For each output channel p:

        W̃[p] = amplitude[p] · basis(frequency[p] · raw_weight[p] + phase[p])
        y    = conv1d(x, W̃) + bias

    Args:
        *args: The arguments of `torch.nn.Conv1d`: `in_channels`, `out_channels`, `kernel_size`, `stride`,
            `padding`, `dilation`, `groups`, `bias`, `padding_mode`, `device` and `dtype`.
        tunable: Whether to learn `amplitude`, `frequency` and `phase`, each (C_out,) and initially 1, 1
            and 0. Otherwise they keep these values and are stored as None.
        basis: "sin", "cos", or "identity", an experimental control without the sine.
        **kwargs: The arguments of `torch.nn.Conv1d`, by keyword.

    Attributes:
        raw_weight: The learned parameter, (C_out, C_in / groups, kernel_size).
        weight: W̃, read-only. Initially it equals the weight of a `torch.nn.Conv1d` with the same seed.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> layer = sk.SinConv1d(2, 4, kernel_size=5, stride=2)
        >>> layer(torch.randn(8, 2, 33)).shape
        torch.Size([8, 4, 15])
    """


class SinConv2d(SinConvNd, nn.Conv2d):
    """A `torch.nn.Conv2d` whose effective weight is a sine of the stored parameter.

    It maps (N, C_in, H, W) to (N, C_out, H_out, W_out), where N is optional. For each output channel p:

        W̃[p] = amplitude[p] · basis(frequency[p] · raw_weight[p] + phase[p])
        y    = conv2d(x, W̃) + bias

    Args:
        *args: The arguments of `torch.nn.Conv2d`: `in_channels`, `out_channels`, `kernel_size`, `stride`,
            `padding`, `dilation`, `groups`, `bias`, `padding_mode`, `device` and `dtype`.
        tunable: Whether to learn `amplitude`, `frequency` and `phase`, each (C_out,) and initially 1, 1
            and 0. Otherwise they keep these values and are stored as None.
        basis: "sin", "cos", or "identity", an experimental control without the sine.
        **kwargs: The arguments of `torch.nn.Conv2d`, by keyword.

    Attributes:
        raw_weight: The learned parameter, (C_out, C_in / groups, *kernel_size).
        weight: W̃, read-only. Initially it equals the weight of a `torch.nn.Conv2d` with the same seed.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> layer = sk.SinConv2d(1, 32, kernel_size=3, padding="same")
        >>> layer(torch.randn(8, 1, 40, 64)).shape
        torch.Size([8, 32, 40, 64])
        >>> torch.equal(layer.weight, layer.raw_weight.sin())
        True
    """


class SinConv3d(SinConvNd, nn.Conv3d):
    """A `torch.nn.Conv3d` whose effective weight is a sine of the stored parameter.

    It maps (N, C_in, D, H, W) to (N, C_out, D_out, H_out, W_out), where N is optional. For each output
    channel p:

        W̃[p] = amplitude[p] · basis(frequency[p] · raw_weight[p] + phase[p])
        y    = conv3d(x, W̃) + bias

    Args:
        *args: The arguments of `torch.nn.Conv3d`: `in_channels`, `out_channels`, `kernel_size`, `stride`,
            `padding`, `dilation`, `groups`, `bias`, `padding_mode`, `device` and `dtype`.
        tunable: Whether to learn `amplitude`, `frequency` and `phase`, each (C_out,) and initially 1, 1
            and 0. Otherwise they keep these values and are stored as None.
        basis: "sin", "cos", or "identity", an experimental control without the sine.
        **kwargs: The arguments of `torch.nn.Conv3d`, by keyword.

    Attributes:
        raw_weight: The learned parameter, (C_out, C_in / groups, *kernel_size).
        weight: W̃, read-only. Initially it equals the weight of a `torch.nn.Conv3d` with the same seed.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> layer = sk.SinConv3d(2, 4, kernel_size=3, padding=1, tunable=True)
        >>> layer(torch.randn(1, 2, 6, 8, 8)).shape
        torch.Size([1, 4, 6, 8, 8])
        >>> layer.amplitude.tolist()
        [1.0, 1.0, 1.0, 1.0]
    """


class SinLinear(SineLayer, nn.Linear):
    """A `torch.nn.Linear` whose effective weight is a sine of the stored parameter.

    It maps (..., in_features) to (..., out_features). For each output feature p:

        W̃[p] = amplitude[p] · basis(frequency[p] · raw_weight[p] + phase[p])
        y    = x · W̃ᵀ + bias

    Args:
        *args: The arguments of `torch.nn.Linear`: `in_features`, `out_features`, `bias`, `device` and
            `dtype`.
        tunable: Whether to learn `amplitude`, `frequency` and `phase`, each (out_features,) and initially
            1, 1 and 0. Otherwise they keep these values and are stored as None.
        basis: "sin", "cos", or "identity", an experimental control without the sine.
        **kwargs: The arguments of `torch.nn.Linear`, by keyword.

    Attributes:
        raw_weight: The learned parameter, (out_features, in_features).
        weight: W̃, read-only. Initially it equals the weight of a `torch.nn.Linear` with the same seed.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> layer = sk.SinLinear(6, 4, tunable=True)
        >>> layer(torch.randn(5, 6)).shape
        torch.Size([5, 4])
        >>> list(layer.state_dict())
        ['raw_weight', 'bias', 'amplitude', 'frequency', 'phase']
    """

    def forward(self, input: Tensor) -> Tensor:
        """Apply the linear transformation.

        Args:
            input: (..., in_features).

        Returns:
            The output, (..., out_features).
        """
        if isinstance(input, Proxy):
            return trace_forward(SinLinear.forward, self, input)
        return check_and_multiply(
            input, self.raw_weight, self.bias, self.amplitude, self.frequency, self.phase, self.basis
        )
