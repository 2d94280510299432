"""Compares `sonic_conv` on every backend with the reference, on listed and on generated cases."""

import functools
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sinbasis_kernels as sk
from sinbasis_kernels.sonic import reference
from sinbasis_kernels.sonic.modes import pack_modes, sample_raw_modes, unpack_modes

from ..harness.compare import (
    DEVICE,
    DTYPES,
    TOLERANCES,
    assert_close,
    assert_matches,
    each_dtype,
    randn,
    to_channels_last,
)


@dataclass(frozen=True)
class Case:
    """The shapes and options of one call to `sonic_conv`."""

    size: tuple
    batch_size: int = 2
    in_channels: int | None = 5  # None omits in_mix
    mode_count: int = 3
    out_channels: int | None = 4  # None omits out_mix
    has_bias: bool = True
    stride: int | tuple = 1
    boundary: str = "circular"
    spacing: object = 1.0  # or "per-sample", for a different spacing in each sample
    channels_last: bool = False
    mean: float = 0.0

    def make_tensors(self, dtype):
        """Return random differentiable arguments, by name."""
        rank = len(self.size)
        x = randn(self.batch_size, self.in_channels or self.mode_count, *self.size)
        x = (x.relu() + self.mean if self.mean else x).to(dtype)
        modes = unpack_modes(sample_raw_modes(self.mode_count, rank, True, DEVICE), rank, raw=True)
        modes = modes._replace(direction=randn(self.mode_count, rank), diffusion=modes.damping / 3)
        return {
            "x": to_channels_last(x) if self.channels_last else x,
            "modes": pack_modes(modes),
            "in_mix": self.in_channels and randn(self.mode_count, self.in_channels) / self.in_channels**0.5,
            "out_mix": self.out_channels and randn(self.out_channels, self.mode_count),
            # A large bias would hide errors in the rest of the output.
            "bias": randn(self.out_channels or self.mode_count) / 20 if self.has_bias else None,
        }

    def call_function(self, function, x, modes, **mixers):
        """Call `function`, which has the signature of `sonic_conv`, with this case's options."""
        spacing = self.spacing
        if spacing == "per-sample":
            spacing = torch.linspace(0.5, 2, self.batch_size * len(self.size)).view(self.batch_size, -1)
        modes = unpack_modes(modes, len(self.size), raw=False)
        return function(x, modes, **mixers, stride=self.stride, spacing=spacing, boundary=self.boundary)

    def assert_matches_reference(self, dtype, function=sk.sonic_conv):
        """Compare the output and all gradients with the reference, and return the output."""
        functions = (functools.partial(self.call_function, f) for f in (function, reference.sonic_conv))
        y = assert_matches(*functions, self.make_tensors(dtype))
        assert y.dtype == dtype
        return y


PLANE_CASES = {
    "7": Case((7, 7)),
    "14 in a loop of samples": Case((14, 14), batch_size=13),
    "28": Case((28, 28), mean=3),
    "56": Case((56, 56), mode_count=2),
    "64 in a loop of samples": Case(
        (64, 64), batch_size=5, in_channels=2, mode_count=2, out_channels=2, mean=3
    ),
    "31x33": Case((31, 33), mode_count=2),
    "64x6": Case((64, 6), mode_count=2),
    "5x60": Case((5, 60), mode_count=2),
    "axes of 1 and 2": Case((1, 2), batch_size=6),
    "zero boundary": Case((9, 16), boundary="zeros", mean=3),
    "stride": Case((13, 16), stride=(2, 3)),
    "stride and zero boundary": Case((8, 7), stride=2, boundary="zeros"),
    "anisotropic": Case((12, 10), spacing=(0.7, 2.5)),
    "a spacing for each sample": Case((12, 10), batch_size=12, spacing="per-sample"),
    "channels-last": Case((6, 10), channels_last=True),
    "depthwise": Case((10, 12), in_channels=None, out_channels=None),
    "depthwise channels-last": Case(
        (4, 6), in_channels=None, out_channels=None, channels_last=True, has_bias=False
    ),
    "more modes than channels": Case((6, 7), in_channels=2, mode_count=5, out_channels=2, channels_last=True),
    "more modes, with every option": Case(
        (5, 4),
        in_channels=2,
        mode_count=5,
        out_channels=1,
        has_bias=False,
        stride=2,
        boundary="zeros",
        spacing="per-sample",
    ),
    "no in_mix": Case((4, 6), in_channels=None, channels_last=True),
    "no out_mix": Case((4, 6), out_channels=None, channels_last=True),
}
DEPTHWISE = {"in_channels": None, "out_channels": None}
EVERY_OPTION = {"stride": 2, "boundary": "zeros", "spacing": "per-sample", "mean": 3}
MULTIPASS_CASES = {
    "signal": Case((100,), mean=3),
    "signals in several tiles": Case((33,), batch_size=70, mode_count=2, spacing="per-sample", **DEPTHWISE),
    "signal with every option": Case((33,), **EVERY_OPTION),
    "signal too long to invert on chip": Case((301,), mode_count=2, mean=3, **DEPTHWISE),
    "signal that inverts on chip only with its stride": Case((200,), mode_count=2, stride=3, mean=3),
    "80x301": Case((80, 301), batch_size=1, mode_count=1, mean=3),
    "131x20": Case((131, 20), batch_size=1, mode_count=2, spacing=(0.7, 2.5)),
    "plane with every option": Case((67, 9), mode_count=2, **EVERY_OPTION, **DEPTHWISE),
    "depthwise channels-last plane": Case((6, 9), mode_count=8, channels_last=True, mean=3, **DEPTHWISE),
    "volume": Case((6, 5, 8), spacing=(3.0, 0.7, 0.9), mean=3),
    "volume in several tiles": Case((19, 7, 21), batch_size=1, mode_count=2),
    "volume of wide slices": Case((3, 3, 130), batch_size=1, mode_count=1, mean=3),
    "strided volume of tall slices": Case((3, 65, 3), batch_size=1, mode_count=1, stride=2, boundary="zeros"),
    "deep volume": Case((130, 3, 4), batch_size=1, mode_count=2, mean=3),
    "volume of one slice": Case((1, 4, 3), batch_size=4, mean=3),
    "strided volume": Case((4, 6, 7), channels_last=True, stride=(1, 2, 3), spacing="per-sample", mean=3),
    "volume with every option": Case((3, 4, 5), channels_last=True, **EVERY_OPTION, **DEPTHWISE),
}
LIBRARY_FFT_CASES = {
    "long signal": Case((1000,), mean=3),
    "long prime signal": Case((521,), mode_count=6, **EVERY_OPTION, **DEPTHWISE),
    "long plane": Case((3, 514), channels_last=True, spacing=(0.7, 2.5), **DEPTHWISE),
    "volume with axes of 1 and 2": Case((130, 2, 1), mean=3),
    "signal stem": Case((40,), in_channels=1, mode_count=5, out_channels=6, mean=3),
    "signal head": Case((41,), in_channels=6, mode_count=5, out_channels=2, stride=3),
    "many modes on a plane": Case(
        (6, 7), in_channels=3, mode_count=20, out_channels=2, channels_last=True, mean=3
    ),
    "many modes in a volume": Case((3, 4, 6), in_channels=2, mode_count=32, out_channels=17, **EVERY_OPTION),
}
CASES = PLANE_CASES | MULTIPASS_CASES | LIBRARY_FFT_CASES
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())


@each_dtype
@each_case
def test_sonic_conv_on_listed_cases_matches_reference(backend, case, dtype):
    y = case.assert_matches_reference(dtype)
    assert (y.movedim(1, -1) if case.channels_last else y).is_contiguous()


@each_case
def test_sonic_conv_and_eager_baseline_in_float64_match_reference(case):
    tensors = {name: t if t is None else t.double() for name, t in case.make_tensors(torch.float32).items()}
    reference_function = functools.partial(case.call_function, reference.sonic_conv)
    for function in (sk.sonic_conv, functools.partial(reference.sonic_conv, eager=True)):
        assert_matches(functools.partial(case.call_function, function), reference_function, tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [(128, 128), (100, 20), (9, 65)], ids=str)
def test_sonic_conv_on_large_half_precision_planes_matches_reference(backend, size, dtype):
    case = Case(size, batch_size=1, in_channels=2, mode_count=2, out_channels=2, mean=3)
    case.assert_matches_reference(dtype)


@pytest.mark.triton
@each_dtype
@pytest.mark.parametrize("size", [(28, 28), (56, 56), (70, 9), (40, 5, 12)], ids=str)
def test_sonic_conv_with_sm89_plans_matches_reference(monkeypatch, size, dtype):
    from sinbasis_kernels.triton_utils.device import DeviceProperties

    monkeypatch.setattr(
        "sinbasis_kernels.triton_utils.device.INTERPRETER_PROPERTIES", DeviceProperties(89, 1)
    )
    case = Case(size, batch_size=3 if max(size) <= 56 and len(size) == 2 else 1, mode_count=2)
    with sk.backend("triton"):
        case.assert_matches_reference(dtype)


def test_sonic_conv_with_chunked_modes_on_cpu_matches_reference(monkeypatch):
    monkeypatch.setattr("sinbasis_kernels.sonic.torch_impl._CPU_CHUNK_ELEMENTS", 2 * 2 * 8 * 6 * 10)
    case = Case((4, 3, 5), mode_count=5, channels_last=True, **EVERY_OPTION, **DEPTHWISE)
    with sk.backend("torch"):
        case.assert_matches_reference(torch.float32)


@settings(max_examples=15)
@given(
    case=st.builds(
        Case,
        size=st.tuples(st.integers(3, 600))
        | st.tuples(st.integers(3, 32), st.integers(3, 32))
        | st.tuples(st.integers(3, 150), st.integers(1, 12))
        | st.tuples(*[st.integers(2, 9)] * 3),
        batch_size=st.integers(1, 2),
        in_channels=st.none() | st.integers(1, 40),
        mode_count=st.integers(2, 3),
        out_channels=st.none() | st.integers(1, 40),
        has_bias=st.booleans(),
        stride=st.integers(1, 3),
        boundary=st.sampled_from(["circular", "zeros"]),
        spacing=st.sampled_from([1.0, 0.6, "per-sample"]),
        channels_last=st.booleans(),
    ),
    dtype=st.sampled_from(DTYPES),
)
def test_sonic_conv_on_generated_cases_matches_reference(backend, case, dtype):
    torch.manual_seed(0)
    case.assert_matches_reference(dtype)


def test_reference_on_plane_wave_scales_by_frequency_response():
    """A closed-form case: ω = (π/2, 0) and direction (3, 4)/5 give ω · direction = 0.3π."""
    modes = sk.Modes(*torch.tensor([[2.0], [0.5], [0.25], [0.125], [0.5]]), torch.tensor([[3.0, 4.0]]))
    phase = torch.arange(8.0, dtype=torch.float64)[:, None].expand(1, 1, 8, 6) * (torch.pi / 2)
    omega_parallel, real_part = 0.3 * torch.pi, 0.25 + 0.5 * 0.16 * torch.pi**2
    exponentials = (
        torch.exp(1j * (0.5 + s * phase)) / complex(real_part, s * omega_parallel - 0.125) for s in (1, -1)
    )
    assert_close(reference.sonic_conv(phase.cos(), modes), sum(exponentials).real, 1e-12)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float16, 600),
        (torch.float16, 1e-3),
        (torch.bfloat16, 1e15),
        (torch.float32, 1e-15),
        (torch.float32, 0),
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [(64, 64), (16, 16, 16)], ids=str)
def test_sonic_conv_at_dtype_range_limits_matches_reference(backend, size, dtype, scale):
    case = Case(size, batch_size=1, in_channels=None, mode_count=2, out_channels=None, has_bias=False, mean=1)
    tensors = case.make_tensors(torch.float32)
    tensors["x"] = (tensors["x"] * scale).to(dtype)
    assert_matches(
        *(functools.partial(case.call_function, f) for f in (sk.sonic_conv, reference.sonic_conv)), tensors
    )


def test_sonic_conv_with_sharp_resonance_does_not_overflow(backend):
    """One bin, in a separate strip, has a gain of 10⁶. The other bins have a gain of about 1."""
    values = [[1.0], [0.0], [1e-6], [0.0], [0.0]]
    modes = sk.Modes(*torch.tensor(values, device=DEVICE), torch.tensor([[1.0, 0.0]], device=DEVICE))
    x = randn(1, 1, 64, 64)
    assert_close(sk.sonic_conv(x, modes), reference.sonic_conv(x, modes), TOLERANCES[torch.float32][0])


@pytest.mark.triton
def test_sonic_conv_precision_follows_allow_tf32():
    case = Case((16, 16), in_channels=32, has_bias=False)
    tensors = case.make_tensors(torch.float32)
    expected = case.call_function(reference.sonic_conv, **tensors)
    with sk.backend("triton"):
        assert_close(case.call_function(sk.sonic_conv, **tensors), expected, 2e-5)
        torch.backends.cuda.matmul.allow_tf32 = True
        actual = case.call_function(sk.sonic_conv, **tensors)
        assert 1e-4 < (actual - expected).norm() / expected.norm() < 4e-3
