"""Frequency responses on the half spectrum of a real FFT, and their gradients, in torch operations.

Conjugation uses `conj_physical_`. Inside an operator that runs under a dispatch mode, as on a compiled
model's first call, torch ignores the lazy conjugate flag that `conj()` sets.
"""

import abc
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..utils.torch_internals import are_transforms_active
from .modes import LOG_LIMIT, get_direction_norm, unpack_modes


class FilterBank(abc.ABC):
    """M filters on the frequency grid of a real FFT.

    Args:
        parameters: The packed modes, or a response table.
        fft_size: The length of the transform along each spatial axis.
    """

    def __init__(self, parameters: Tensor, fft_size: Sequence[int]) -> None:
        self.parameters, self.fft_size, self.point_count = parameters, fft_size, math.prod(fft_size)

    @abc.abstractmethod
    def compute_scaled_response(self) -> Tensor:
        """Return the response divided by the FFT's point count: complex (1 or N, M, *half spectrum)."""

    @abc.abstractmethod
    def compute_gradient(self, cross_spectrum: Tensor) -> Tensor:
        """Return the gradient of `parameters`.

        `cross_spectrum` is rfftn(grad_v) · conj(rfftn(u)), for the filters' input u and output v. The
        computation is in place, and invalidates both `cross_spectrum` and this object.
        """

    def compute_response(self) -> Tensor:
        """Return the multiplier of `rfftn`'s result, (M, *half spectrum), if all samples share it."""
        return self.compute_scaled_response()[0] * self.point_count

    def compute_spatial_kernel(self) -> Tensor:
        """Return each filter's response to an impulse at the index n // 2 of every axis."""
        axes = tuple(range(1, 1 + len(self.fft_size)))
        return torch.fft.fftshift(torch.fft.irfftn(self.compute_response(), self.fft_size), axes)

    def double_mirrored_bins_(self, spectrum: Tensor) -> Tensor:
        """Double, in place, the bins whose mirror the half spectrum omits, for a sum over all bins."""
        spectrum[..., 1 : (self.fft_size[-1] + 1) // 2].mul_(2)
        return spectrum


class TableFilterBank(FilterBank):
    """Filters from a learned response table, (M, *half spectrum, 2)."""

    def compute_scaled_response(self) -> Tensor:
        # A CPU's inverse FFT symmetrizes the response as `compute_response` does. cuFFT need not, and a
        # traced program may later run on a GPU.
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if self.parameters.is_cpu and not is_traced and not are_transforms_active():
            return torch.view_as_complex((self.parameters * (1 / self.point_count)).contiguous())[None]
        return (self.compute_response() / self.point_count)[None]

    def compute_response(self) -> Tensor:
        """Return the table with columns 0 and Nyquist, which hold their own mirror bins, made Hermitian."""
        response, axes = torch.complex(*self.parameters.unbind(-1)), tuple(range(1, len(self.fft_size)))
        last_length = self.fft_size[-1]
        edge_columns = response[..., :: last_length if last_length % 2 else last_length // 2]
        mirrored = edge_columns.flip(axes).roll((1,) * len(axes), axes) if axes else edge_columns.clone()
        edge_columns.add_(mirrored.conj_physical_()).mul_(0.5)
        return response

    def compute_gradient(self, cross_spectrum: Tensor) -> Tensor:
        grad_response = self.double_mirrored_bins_(cross_spectrum.sum(0))
        return (torch.view_as_real(grad_response) / self.point_count).contiguous()


class ResolventFilterBank(FilterBank):
    """The response T(ω) of every mode, at each bin of `rfftn` and at the bin's mirror.

        T(ω) = amplitude · exp(i · phase) / D(ω)
        D(ω) = damping + diffusion · omega_perp_squared + i · (omega_parallel − frequency)

    `omega_parallel` is the component of ω along the mode's direction, and `omega_perp_squared` is the
    squared norm of the remainder. T is not Hermitian, so the real part of the full transform needs
    (T[k] + conj(T[−k mod n])) / 2.

    Per-bin tensors have the shape (2, 1 or N, M, *half spectrum), where the first axis selects the bin or
    its mirror. The time depends on the number of torch calls for small planes, and on the number of
    per-bin tensors for volumes, so the code minimizes both.

    Args:
        packed_modes: (M, 4 + d), or (M, 5 + d) with diffusion.
        log_parameterized: Whether `packed_modes` holds the logarithms of damping and diffusion.
        fft_size: The length of the transform along each of the d axes.
        spacing: (d,) or (N, d), or None for 1.
    """

    def __init__(
        self, packed_modes: Tensor, log_parameterized: bool, fft_size: Sequence[int], spacing: Tensor | None
    ) -> None:
        super().__init__(packed_modes, fft_size)
        rank = len(fft_size)
        modes = unpack_modes(packed_modes.view(*packed_modes.shape, *[1] * rank), rank, log_parameterized)
        self.log_parameterized, self.modes = log_parameterized, modes
        self.direction_norm = get_direction_norm(modes.direction)
        self.unit_direction = modes.direction / self.direction_norm
        self.omegas = [self._compute_omega(axis, spacing) for axis in range(rank)]
        axes = zip(self.unit_direction.unbind(1), self.omegas, strict=True)
        omega_parallel = functools.reduce(torch.add, [component * omega for component, omega in axes])
        omega_squared = functools.reduce(torch.add, [omega.square() for omega in self.omegas])
        omega_perp_squared = omega_squared - omega_parallel.square()
        denominator_real = torch.addcmul(modes.damping, modes.diffusion, omega_perp_squared)
        self.scaled_phasor = torch.complex(modes.phase.cos(), modes.phase.sin()) / (2 * self.point_count)
        self.inverse_denominator = torch.complex(
            denominator_real, omega_parallel - modes.frequency
        ).reciprocal_()
        self.gain = self.scaled_phasor * modes.amplitude

    def _compute_omega(self, axis: int, spacing: Tensor | None) -> Tensor:
        """Return one axis's angular frequencies. As in `fftfreq`, Nyquist is negative, also as a mirror."""
        length, rank = self.fft_size[axis], len(self.fft_size)
        bin_count = length // 2 + 1 if axis == rank - 1 else length
        bins = torch.arange(bin_count, dtype=torch.int32, device=self.parameters.device)
        bins = (torch.stack([bins, -bins]) + length // 2) % length - length // 2
        omega = (bins.to(self.parameters.dtype) / length * (2 * math.pi)).view(
            2, *[1] * (2 + axis), -1, *[1] * (rank - 1 - axis)
        )
        return omega if spacing is None else omega / spacing[..., axis].view(-1, *[1] * (1 + rank))

    def compute_scaled_response(self) -> Tensor:
        at_bin, at_mirror = self.inverse_denominator.unbind()
        return (self.gain * at_mirror).conj_physical_().add_(self.gain * at_bin)

    def _compute_gradient_terms(self, cross_spectrum: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sums over the bins that both gradients need. This overwrites `cross_spectrum`.

        Let c be conj(cross_spectrum) at a bin and `cross_spectrum` at its mirror. The loss changes by
        Σ real(dT · c) / (2 · point_count) over both, which is −Σ real(sensitivity · dD). D is quadratic in ω,
        so three moments of the sensitivity suffice, and one product for each axis computes them all.

        Returns:
            Σ c / D, (M,), and the moments, complex (1 or N, M, 3ᵈ). The index of a moment has one base-3
            digit for each axis, which is the power of its ω.
        """
        terms = torch.empty_like(self.inverse_denominator)
        if len(cross_spectrum) > terms.shape[1]:
            cross_spectrum = cross_spectrum.sum(0, keepdim=True)
        torch.mul(self.double_mirrored_bins_(cross_spectrum), self.inverse_denominator[1], out=terms[1])
        torch.mul(cross_spectrum.conj_physical_(), self.inverse_denominator[0], out=terms[0])
        quotient_sum = terms.sum((0, 1, *range(3, terms.ndim)))
        moments = torch.view_as_real(terms.mul_(self.inverse_denominator))
        for axis, omega in enumerate(self.omegas):
            omega = omega.flatten(2)
            powers = torch.stack([torch.ones_like(omega), omega, omega.square()], 2)[:, :, None]
            moments = powers @ moments.reshape(*terms.shape[:2], terms.shape[2] * 3**axis, omega.shape[2], -1)
        moments = torch.view_as_complex(moments.sum(0).view(*terms.shape[1:3], -1, 2)) * self.gain.view(-1, 1)
        return quotient_sum, moments

    def _split_moments(self, moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sums of the sensitivity times 1, ω and ω · ωᵀ: (...), (..., d) and (..., d, d)."""
        rank = len(self.fft_size)
        steps = 3 ** torch.arange(rank - 1, -1, -1, device=moments.device)
        second_moment = moments.index_select(-1, (steps[:, None] + steps).flatten()).unflatten(
            -1, (rank, rank)
        )
        return moments[..., 0], moments.index_select(-1, steps), second_moment

    def _compute_direction_gradient(self, first_moment: Tensor, second_moment: Tensor) -> Tensor:
        """Return the gradient of `unit_direction`, (1 or N, M, d)."""
        parallel_moment = (second_moment.real * self.unit_direction.flatten(1)[:, None]).sum(-1)
        return torch.addcmul(first_moment.imag, self.modes.diffusion.view(-1, 1), parallel_moment, value=2)

    def compute_log_spacing_gradient(self, cross_spectrum: Tensor) -> Tensor:
        """Return the gradient of log(spacing), (1 or N, d). It works in place, like `compute_gradient`."""
        _, first_moment, second_moment = self._split_moments(self._compute_gradient_terms(cross_spectrum)[1])
        # The spacing divides ω, so this is −ω times the gradient of ω.
        isotropic_term = 2 * self.modes.diffusion.view(-1, 1) * second_moment.real.diagonal(0, -2, -1)
        grad_unit_direction = self._compute_direction_gradient(first_moment, second_moment)
        return (isotropic_term - grad_unit_direction * self.unit_direction.flatten(1)).sum(1)

    def compute_gradient(self, cross_spectrum: Tensor) -> Tensor:
        quotient_sum, moments = self._compute_gradient_terms(cross_spectrum)
        sensitivity_sum, first_moment, second_moment = self._split_moments(moments.sum(0))
        modes, unit_direction = self.modes, self.unit_direction.flatten(1)
        rotated_sum = self.scaled_phasor.flatten() * quotient_sum

        grad_unit_direction = self._compute_direction_gradient(first_moment, second_moment)
        grad_radial = (grad_unit_direction * unit_direction).sum(1, keepdim=True)
        grad_tangential = torch.addcmul(grad_unit_direction, grad_radial, unit_direction, value=-1)

        projection = unit_direction[:, :, None] * unit_direction[:, None]
        projection.diagonal(0, 1, 2).sub_(1)  # minus the projection perpendicular to the direction
        grad_damping, grad_diffusion = -sensitivity_sum.real, (projection * second_moment.real).sum((1, 2))
        if self.log_parameterized:
            is_unclamped = self.parameters.abs() <= LOG_LIMIT
            grad_damping = grad_damping * modes.damping.flatten() * is_unclamped[:, 2]
            grad_diffusion = grad_diffusion * modes.diffusion.flatten() * is_unclamped[:, -1]
        grad_amplitude, grad_phase = rotated_sum.real, -modes.amplitude.flatten() * rotated_sum.imag
        grad_frequency = -sensitivity_sum.imag
        grad_direction = grad_tangential / self.direction_norm.flatten(1)
        columns = [grad_amplitude, grad_phase, grad_damping, grad_frequency]
        columns += [*grad_direction.unbind(1), grad_diffusion]
        return torch.stack(columns[: self.parameters.shape[1]], 1)
