"""The parameters of the oriented filters, and the packed matrix that passes them to the kernels.

The packed matrix has a row for each mode: amplitude, phase, damping, frequency, the d components of the
direction, then diffusion. If the last column is absent, diffusion is zero. A layer's `raw_modes` is
log-parameterized: it holds the logarithms of damping and diffusion, so that every value is valid.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LOG_LIMIT = 10.0  # Logarithms are clamped to ±LOG_LIMIT, which keeps the response and its gradient finite.
MIN_DIRECTION_NORM = 1e-12  # A direction with a smaller norm counts as zero, and makes the mode isotropic.


class Modes(NamedTuple):
    """The parameters of M oriented filters over d spatial axes, for `sonic_conv`.

    With ω = 2π · fftfreq(n, spacing) on each axis, mode m has the frequency response:

        ω∥      = ω · direction[m] / |direction[m]|
        T[m](ω) = amplitude[m] · exp(i · phase[m])
                  / (damping[m] + diffusion[m] · (|ω|² − ω∥²) + i · (ω∥ − frequency[m]))

    Attributes:
        amplitude: The magnitude of the gain, (M,).
        phase: The phase of the gain in radians, (M,).
        damping: The decay rate along the direction, (M,). It must be positive. The spatial kernel extends
            over a distance of about 1 / damping.
        frequency: The angular frequency at which the kernel oscillates along the direction, (M,).
        diffusion: The smoothing perpendicular to the direction, (M,). It must be at least 0.
        direction: The orientation, (M, d), in the order of the tensor's axes. It need not be normalized,
            and a zero vector makes the mode isotropic.

    Example:
        >>> import torch
        >>> import sinbasis_kernels as sk
        >>> one = torch.ones(1)
        >>> modes = sk.Modes(
        ...     amplitude=one, phase=0 * one, damping=0.5 * one, frequency=0 * one, diffusion=0 * one,
        ...     direction=torch.tensor([[1.0]]),
        ... )
        >>> sk.sonic_conv(torch.ones(1, 4), modes)  # The gain at ω = 0 is amplitude / damping.
        tensor([[2., 2., 2., 2.]])
    """

    amplitude: Tensor
    phase: Tensor
    damping: Tensor
    frequency: Tensor
    diffusion: Tensor
    direction: Tensor


def is_table(filters: Tensor) -> bool:
    """Return whether `filters` is a response table, (M, *half spectrum, 2), instead of packed modes."""
    return filters.ndim > 2


def pack_modes(modes: Modes) -> Tensor:
    """Stack the fields of `modes` into the packed matrix, (M, 5 + d)."""
    amplitude, phase, damping, frequency, diffusion, direction = modes
    return torch.stack([amplitude, phase, damping, frequency, *direction.unbind(1), diffusion], 1)


def unpack_modes(packed_modes: Tensor, rank: int, raw: bool) -> Modes:
    """Split a packed matrix into `Modes`. If `raw`, clamp and exponentiate damping and diffusion."""

    def decode_column(column: Tensor) -> Tensor:
        return column.clamp(-LOG_LIMIT, LOG_LIMIT).exp() if raw else column

    amplitude, phase, damping, frequency = packed_modes[:, :4].unbind(1)
    has_diffusion = packed_modes.shape[1] == rank + 5
    diffusion = decode_column(packed_modes[:, -1]) if has_diffusion else torch.zeros_like(damping)
    direction = packed_modes[:, 4 : 4 + rank]
    return Modes(amplitude, phase, decode_column(damping), frequency, diffusion, direction)


def get_direction_norm(direction: Tensor) -> Tensor:
    """Return the divisor that normalizes each direction: its norm, or 1 for a zero vector."""
    norm_squared = direction.square().sum(1, keepdim=True)
    return torch.where(norm_squared > MIN_DIRECTION_NORM**2, norm_squared, 1).sqrt()


def sample_raw_modes(mode_count: int, rank: int, has_diffusion: bool, device: torch.device) -> Tensor:
    """Sample initial log-parameterized modes: decay lengths of 1 to 10, and evenly spaced directions."""
    damping_uniform, frequency_uniform, phase_uniform = torch.rand(
        3, mode_count, dtype=torch.float32, device=device
    )
    log_damping = damping_uniform * math.log(0.1)
    damping = log_damping.exp()
    packed_modes = pack_modes(
        Modes(
            amplitude=damping,
            phase=2 * math.pi * phase_uniform,
            damping=log_damping,
            frequency=2 * damping * frequency_uniform,
            diffusion=torch.full_like(damping, math.log(0.02)),
            direction=_make_evenly_spaced_directions(mode_count, rank, device),
        )
    )
    return packed_modes if has_diffusion else packed_modes[:, :-1]


def _make_evenly_spaced_directions(mode_count: int, rank: int, device: torch.device) -> Tensor:
    """Return unit vectors (M, d): alternating signs in 1-D, a circle in 2-D, a Fibonacci sphere in 3-D."""
    index = torch.arange(mode_count, dtype=torch.float32, device=device)
    if rank == 1:
        return (1 - 2 * (index % 2))[:, None]
    angle = index * (2 * math.pi / mode_count if rank == 2 else math.pi * (3 - math.sqrt(5)))
    circle = torch.stack([angle.cos(), angle.sin()], 1)
    if rank == 2:
        return circle
    height = (1 - (2 * index + 1) / mode_count)[:, None]
    return torch.cat([height, (1 - height.square()).sqrt() * circle], 1)
