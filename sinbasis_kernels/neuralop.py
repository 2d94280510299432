"""A SONIC layer for the models of the neuraloperator package. This module does not import that package."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .sonic.layers import Sonic1d, Sonic2d, Sonic3d
from .sonic.resolution import scale_spacing
from .utils.checks import to_int_tuple

__all__ = ["SonicSpectralConv"]

_LAYER_CLASSES_BY_RANK = {1: Sonic1d, 2: Sonic2d, 3: Sonic3d}
# neuraloperator passes these to every layer. They configure a table of weights, which SONIC does not have.
_WEIGHT_TABLE_OPTIONS = frozenset(
    [
        "decomposition_kwargs",
        "enforce_hermitian_symmetry",
        "factorization",
        "fixed_rank_modes",
        "fno_block_precision",
        "implementation",
        "max_n_modes",
        "rank",
    ]
)


class SonicSpectralConv(nn.Module):
    """A SONIC layer with the interface of neuraloperator's `SpectralConv`, for `FNO(conv_module=...)`.

    Every input covers the same extent, whatever its size. Each call sets the layer's spacing to
    `n_modes` / size, so a model that is trained at one resolution can be evaluated at another.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        n_modes: A length for each of the 1, 2 or 3 spatial axes. On a grid of this size the spacing is 1, and
            the initial filters extend over 1 to 10 points. No frequency is truncated.
        resolution_scaling_factor: The ratio of the output's size to the input's: a number, or one for each
            axis.
        separable: Whether the layer is depthwise.
        complex_data: Must be False.
        **options: The keywords of `Sonic2d`, such as `modes` and `boundary`; bind them with
            `functools.partial`. The options of neuraloperator's weight table, such as `factorization`, `rank`
            and `fno_block_precision`, have no effect.

    Attributes:
        layer: The `Sonic1d`, `Sonic2d` or `Sonic3d`.
        reference_size: The initial `n_modes`. Assigning `n_modes` later does not change the layer.

    Raises:
        ValueError: If `complex_data` is true, or `n_modes` has more than 3 axes.

    Example:
        >>> import torch
        >>> from sinbasis_kernels.neuralop import SonicSpectralConv
        >>> conv = SonicSpectralConv(4, 8, n_modes=(16, 16), modes=6)
        >>> conv(torch.randn(2, 4, 32, 48)).shape
        torch.Size([2, 8, 32, 48])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        n_modes: int | Sequence[int],
        *,
        resolution_scaling_factor: float | Sequence[float] | None = None,
        separable: bool = False,
        complex_data: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        rank = 1 if isinstance(n_modes, int) else len(n_modes)
        if rank not in _LAYER_CLASSES_BY_RANK:
            raise ValueError(f"n_modes must have 1, 2 or 3 axes; got {n_modes!r}")
        if complex_data:
            raise ValueError("complex_data must be False; pass the real and imaginary parts as channels")
        self.n_modes = self.reference_size = to_int_tuple("n_modes", n_modes, rank)
        factors = 1 if resolution_scaling_factor is None else resolution_scaling_factor
        self.scaling_factors = tuple(factors) if isinstance(factors, Sequence) else (factors,) * rank
        if len(self.scaling_factors) != rank or min(self.scaling_factors) <= 0:
            raise ValueError(
                f"resolution_scaling_factor must be a positive number, or {rank} of them; got {factors!r}"
            )
        layer_options = {name: value for name, value in options.items() if name not in _WEIGHT_TABLE_OPTIONS}
        self.layer = _LAYER_CLASSES_BY_RANK[rank](
            in_channels, out_channels, **{"depthwise": separable, **layer_options}
        )

    def transform(self, x: Tensor, output_shape: Sequence[int] | None = None) -> Tensor:
        """Resize `x` to the output's size, linearly. neuraloperator calls this on its skip connections.

        Args:
            x: (N, C, *size).
            output_shape: The new size. None selects `size` times `resolution_scaling_factor`.

        Returns:
            (N, C, *output_shape).
        """
        if output_shape is None:
            if all([factor == 1 for factor in self.scaling_factors]):
                return x
            axes = zip(x.shape[2:], self.scaling_factors, strict=True)
            output_shape = [round(length * factor) for length, factor in axes]
        mode = ("linear", "bilinear", "trilinear")[self.layer.rank - 1]
        return F.interpolate(x, tuple(output_shape), mode=mode, align_corners=True)

    def forward(self, x: Tensor, output_shape: Sequence[int] | None = None) -> Tensor:
        """Apply the layer at the spacing that the size of `x` implies.

        Args:
            x: (N, C_in, *size).
            output_shape: As in `transform`.

        Returns:
            (N, C_out, *output_shape).
        """
        if x.ndim != self.layer.rank + 2:
            raise ValueError(
                f"x must have {self.layer.rank + 2} dimensions for n_modes {self.reference_size}; "
                f"got the shape {tuple(x.shape)}"
            )
        spacing = scale_spacing(self.layer.spacing, self.reference_size, x)
        return self.transform(self.layer(x, spacing), output_shape)
