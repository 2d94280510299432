"""SONIC's spectral core in real arithmetic, for ONNX, which has no complex tensors.

A DFT is a matrix product, which is fast and accurate in every ONNX runtime. Only a long axis uses ONNX's DFT
operator. A complex tensor has a last axis of length 2, with the real and the imaginary part.
"""

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..utils.precision import get_compute_dtype
from .modes import get_direction_norm, is_table, unpack_modes
from .params import SpectralCoreArgs

MAX_MATRIX_DFT_LENGTH = 2048


def _multiply_complex(left: Tensor, right: Tensor) -> Tensor:
    (left_real, left_imag), (right_real, right_imag) = left.unbind(-1), right.unbind(-1)
    real = left_real * right_real - left_imag * right_imag
    imag = left_real * right_imag + left_imag * right_real
    return torch.stack([real, imag], -1)


def _apply_dft_matrix(
    z: Tensor, axis: int, input_indices: Tensor, output_indices: Tensor, fft_length: int
) -> Tensor:
    """Return Σ_j z[j] · exp(−2πi · j · k / fft_length) along `axis`, for each k in `output_indices`.

    Negated `output_indices` give the unnormalized inverse.
    """
    # With a dynamic size, the exporter supports a remainder only if the divisor is a tensor.
    exponents = input_indices[:, None] * output_indices % input_indices.new_full((), fft_length)
    angle = exponents.to(z.dtype) * (2 * math.pi) / fft_length
    cos, sin = angle.cos(), angle.sin()
    matrix = torch.stack([torch.stack([cos, -sin], -1), torch.stack([sin, cos], -1)], 1)
    product = z.movedim(axis, -2).flatten(-2) @ matrix.flatten(2).flatten(0, 1)
    return product.unflatten(-1, (-1, 2)).movedim(-2, axis)


def _compute_dft(z: Tensor, axis: int, fft_length: int, stop: int, step: int) -> Tensor:
    """Return the slice [:stop:|step|] of the DFT along `axis`, which is zero-padded to `fft_length`.

    A negative `step` selects the unnormalized inverse.
    """
    if not statically_known_true(fft_length > MAX_MATRIX_DFT_LENGTH):
        input_indices = torch.arange(0, z.shape[axis], device=z.device)
        output_indices = torch.arange(0, stop, abs(step), device=z.device)
        return _apply_dft_matrix(
            z, axis, input_indices, output_indices if step > 0 else -output_indices, fft_length
        )
    z = torch.nn.functional.pad(z.movedim(axis, -2), (0, 0, 0, fft_length - z.shape[axis]))
    # Swapping the real and imaginary parts before and after a DFT gives its inverse.
    z = z if step > 0 else z.flip(-1)
    z = torch.view_as_real(torch.fft.fft(torch.view_as_complex(z.contiguous())))[..., : stop : abs(step), :]
    return (z if step > 0 else z.flip(-1)).movedim(-2, axis)


def _compute_response(core_args: SpectralCoreArgs, fft_size: list[int], dtype: torch.dtype) -> Tensor:
    """Return the modes' response on the full spectrum, or a table's on the half spectrum.

    A table's bins are doubled where the half spectrum omits their mirror.
    """
    filters, spacing, rank = core_args.filters.to(dtype), core_args.spacing, len(fft_size)
    if is_table(filters):
        bins = torch.arange(filters.shape[-2], device=filters.device)
        return filters * (1 + ((bins > 0) & (2 * bins < fft_size[-1])).to(dtype))[:, None]
    modes = unpack_modes(filters.view(*filters.shape, *[1] * rank), rank, core_args.config.log_parameterized)
    omegas = []
    for axis, length in enumerate(fft_size):
        bins = torch.arange(length, device=filters.device)
        bins = torch.where(2 * bins < length, bins, bins - length)
        broadcast_shape = [-1 if index == axis else 1 for index in range(rank)]
        omega = (bins.to(dtype) * (2 * math.pi) / length).view(1, 1, *broadcast_shape)
        omegas.append(omega if spacing is None else omega / spacing[..., axis].view(-1, *[1] * (1 + rank)))
    unit_direction = (modes.direction / get_direction_norm(modes.direction)).unbind(1)
    omega_parallel = sum(component * omega for component, omega in zip(unit_direction, omegas, strict=True))
    omega_perp_squared = sum(omega * omega for omega in omegas) - omega_parallel * omega_parallel
    denominator_conjugate = torch.stack(
        [modes.damping + modes.diffusion * omega_perp_squared, modes.frequency - omega_parallel], -1
    )
    gain = torch.stack([modes.phase.cos(), modes.phase.sin()], -1) * modes.amplitude[..., None]
    inverse_denominator = denominator_conjugate / denominator_conjugate.square().sum(-1, keepdim=True)
    return _multiply_complex(gain, inverse_denominator)


def decompose_core(x: Tensor, core_args: SpectralCoreArgs) -> Tensor:
    """Compute a spectral core that has no mixers, with operations that export to ONNX."""
    size, dtype, config = x.shape[2:], get_compute_dtype(x), core_args.config
    fft_size = config.get_fft_size(size)
    response = _compute_response(core_args, fft_size, dtype)
    z = torch.stack([x, torch.zeros_like(x)], -1).to(dtype)
    for axis in reversed(range(len(size))):
        z = _compute_dft(z, 2 + axis, fft_size[axis], stop=response.shape[axis - len(size) - 1], step=1)
    z = _multiply_complex(z, response)
    for axis in range(len(size)):
        z = _compute_dft(z, 2 + axis, fft_size[axis], stop=size[axis], step=-config.stride[axis])
        z = z / fft_size[axis]
    y = z[..., 0].to(x.dtype)
    return y if core_args.bias is None else y + core_args.bias.view(-1, *[1] * len(size))
