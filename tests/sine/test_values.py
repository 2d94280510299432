"""`sin_conv` on every backend against the reference implementation, on listed and on random cases."""

import functools
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sinbasis_kernels as sk
from sinbasis_kernels.runtime import stages
from sinbasis_kernels.sine import ops, reference

from ..harness.compare import (
    DEVICE,
    DTYPES,
    assert_close,
    assert_matches,
    each_dtype,
    randn,
    to_channels_last,
)

TUNABLE_NAMES = ("amplitude", "frequency", "phase")


@dataclass(frozen=True)
class Case:
    """The shapes and options of one `sin_conv` call."""

    in_channels: int
    out_channels: int
    kernel_size: tuple
    size: tuple
    batch_size: int = 2
    stride: int | tuple = 1
    padding: int | tuple | str = 0
    dilation: int | tuple = 1
    groups: int = 1
    tunable_names: tuple = TUNABLE_NAMES
    has_bias: bool = True
    basis: str = "sin"
    channels_last: tuple = ()  # which of x and weight are channels-last
    weight_scale: float = 1.0

    def make_tensors(self, dtype):
        tensors = {
            "x": randn(self.batch_size, self.in_channels, *self.size, dtype=dtype),
            "weight": randn(self.out_channels, self.in_channels // self.groups, *self.kernel_size)
            * self.weight_scale,
            "bias": randn(self.out_channels) if self.has_bias else None,
            **{name: 1 + randn(self.out_channels) / 4 for name in self.tunable_names},
        }
        return tensors | {name: to_channels_last(tensors[name]) for name in self.channels_last}

    def bind_options(self, function):
        options = {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups", "basis")}
        return functools.partial(function, **options)

    def assert_matches_reference(self, dtype):
        y = assert_matches(
            self.bind_options(sk.sin_conv), self.bind_options(reference.sin_conv), self.make_tensors(dtype)
        )
        assert y.dtype == dtype
        return y


CASES = {
    "one input channel": Case(1, 32, (3, 3), (20, 16), padding=1),
    "one input channel, fixed": Case(1, 32, (3, 3), (9, 7), padding=1, tunable_names=(), has_bias=False),
    "patches": Case(1, 40, (16, 16), (32, 48), stride=16),
    "patches with a remainder": Case(3, 20, (4, 4), (14, 11), stride=4),
    "different options for each axis": Case(
        3, 7, (2, 5), (13, 17), stride=(2, 1), padding=(0, 3), dilation=(3, 2)
    ),
    "same padding with an even kernel": Case(2, 5, (4, 3), (8, 9), padding="same", dilation=(1, 2)),
    "valid padding": Case(2, 100, (3, 3), (6, 6), padding="valid"),
    "256 output channels": Case(2, 256, (1, 1), (4, 4)),
    "fan-in of 128 and 128 output channels": Case(32, 128, (2, 2), (5, 4)),
    "angles up to 100": Case(2, 16, (3, 3), (8, 8), weight_scale=25),
    "small weights": Case(2, 16, (3, 3), (8, 8), weight_scale=1e-2, tunable_names=(), has_bias=False),
    "cosine": Case(2, 6, (3, 3), (8, 8), basis="cos"),
    "identity": Case(2, 6, (3, 3), (8, 8), basis="identity"),
    "amplitude only": Case(2, 6, (3, 3), (8, 8), tunable_names=("amplitude",)),
    "channels-last": Case(3, 6, (3, 3), (8, 9), padding=1, channels_last=("x",)),
    "channels-last weight": Case(3, 6, (3, 2), (8, 9), channels_last=("weight",)),
    "large fan-in": Case(32, 8, (3, 3), (6, 6), padding=1),
    "large fan-in, fixed": Case(130, 4, (3, 3), (4, 4), tunable_names=(), basis="cos"),
    "large fan-in, channels-last": Case(32, 8, (3, 3), (6, 6), channels_last=("x",)),
    "large fan-in, all channels-last": Case(
        32, 8, (3, 3), (6, 6), channels_last=("x", "weight"), basis="identity"
    ),
    "groups": Case(6, 9, (3, 3), (7, 7), groups=3),
    "1-D": Case(3, 5, (7,), (30,), stride=2, padding=3),
    "3-D": Case(2, 4, (3, 1, 2), (5, 4, 6), padding="same", channels_last=("x",)),
    "21x8": Case(1, 20, (21, 8), (26, 12), stride=(1, 2)),
    "large kernel on 6 input channels": Case(6, 5, (10, 7), (11, 9), padding=(2, 0), channels_last=("x",)),
    "patches with 3 input and 260 output channels": Case(3, 260, (16, 16), (16, 35), batch_size=1, stride=16),
    "3-D with every option": Case(
        2, 4, (2, 3, 3), (6, 5, 9), stride=(2, 1, 3), padding=(1, 0, 2), dilation=(1, 2, 1)
    ),
    "large fan-in 1-D": Case(90, 4, (3,), (10,)),
    "depthwise": Case(3, 3, (3, 3), (9, 8), padding=1, groups=3),
    "depthwise 7x7, channels-last": Case(
        20, 20, (7, 7), (8, 7), padding=3, groups=20, channels_last=("x", "weight")
    ),
    "depthwise with every option": Case(
        2, 2, (2, 5), (13, 17), stride=(2, 3), padding=(0, 3), dilation=(3, 1), groups=2, has_bias=False
    ),
    "depthwise 1-D": Case(2, 2, (19,), (700,), batch_size=3, padding="same", groups=2, tunable_names=()),
    "depthwise 3-D": Case(
        4, 4, (3, 2, 2), (5, 4, 6), stride=(1, 2, 1), padding=1, groups=4, channels_last=("x",)
    ),
    "channel multiplier of 2": Case(3, 6, (3, 3), (7, 7), groups=3),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@each_dtype
@each_case
def test_sin_conv_on_listed_cases_matches_reference(backend, case, dtype):
    y = case.assert_matches_reference(dtype)
    assert (y.movedim(1, -1) if case.channels_last else y).is_contiguous()


@each_case
def test_sin_conv_in_float64_matches_reference(case):
    tensors = {
        name: None if tensor is None else tensor.double()
        for name, tensor in case.make_tensors(torch.float32).items()
    }
    assert_matches(case.bind_options(sk.sin_conv), case.bind_options(reference.sin_conv), tensors)


@pytest.mark.triton
@pytest.mark.parametrize("name", CASES)
def test_sin_conv_on_supported_shapes_uses_fused_kernel(name):
    case, tensors = CASES[name], CASES[name].make_tensors(torch.float32)
    with sk.backend("triton"), torch.no_grad(), stages.collect_steps() as steps:
        case.bind_options(sk.sin_conv)(**tensors)
    uses_cudnn = name.startswith(("large fan-in", "groups", "channel multiplier"))
    assert [step.route for step in steps] == (["triton", "torch"] if uses_cudnn else ["triton"])


@pytest.mark.triton
def test_sin_conv_with_chunked_patch_buffer_matches_reference(monkeypatch):
    monkeypatch.setattr("sinbasis_kernels.sine.kernels.conv.MAX_PATCH_BYTES", 2 * 4 * 18 * 36)
    with sk.backend("triton"):
        Case(2, 4, (3, 3), (8, 8), batch_size=5).assert_matches_reference(torch.float32)


@settings(max_examples=12)
@given(data=st.data(), rank=st.integers(1, 3), is_depthwise=st.booleans(), dtype=st.sampled_from(DTYPES))
def test_sin_conv_on_random_ranks_matches_reference(backend, data, rank, is_depthwise, dtype):
    def draw_per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    torch.manual_seed(0)
    conv_options = {
        "stride": draw_per_axis(1, 3),
        "padding": draw_per_axis(0, 2),
        "dilation": draw_per_axis(1, 2),
        "groups": 3 if is_depthwise else 1,
    }
    channels_last = data.draw(st.sets(st.sampled_from(["x", "weight"]))) if rank > 1 else ()
    Case(
        3, 3, draw_per_axis(1, 3), draw_per_axis(5, 8), channels_last=channels_last, **conv_options
    ).assert_matches_reference(dtype)


def make_pair_strategy(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=15)
@given(
    case=st.builds(
        Case,
        in_channels=st.integers(1, 20),
        out_channels=st.integers(4, 70),
        kernel_size=make_pair_strategy(1, 4),
        size=make_pair_strategy(7, 18),
        batch_size=st.integers(1, 3),
        stride=make_pair_strategy(1, 3),
        padding=make_pair_strategy(0, 2),
        dilation=make_pair_strategy(1, 2),
        tunable_names=st.sets(st.sampled_from(TUNABLE_NAMES)).map(sorted),
        has_bias=st.booleans(),
        basis=st.sampled_from(["sin", "cos", "identity"]),
        channels_last=st.sets(st.sampled_from(["x", "weight"])),
    ),
    dtype=st.sampled_from(DTYPES),
)
def test_sin_conv_on_random_cases_matches_reference(backend, case, dtype):
    torch.manual_seed(0)
    case.assert_matches_reference(dtype)


@pytest.mark.triton
@pytest.mark.parametrize("basis", ["sin", "cos"])
def test_sine_weight_kernel_over_float32_range_meets_error_bounds(basis):
    """The absolute error is small up to 10⁴, as is the relative error near the first zero.

    For larger angles the result is bounded, and for non-finite ones it is NaN, as in torch.
    """
    first_zero = 0 if basis == "sin" else torch.pi / 2
    near_zero_angles, large_angles = first_zero + torch.logspace(-4, 0, 500), torch.logspace(5, 38, 497)
    weight = torch.cat(
        [
            torch.linspace(-1e4, 1e4, 20000),
            near_zero_angles,
            large_angles,
            torch.tensor([torch.inf, -torch.inf, torch.nan]),
        ]
    )
    with sk.backend("triton"):
        actual = ops.sine_weight(
            ops.WeightArgs(weight[None].to(DEVICE), None, None, None, basis, torch.float32, False, False)
        )[0].cpu()
    expected = getattr(weight.double(), basis)()
    assert (actual - expected)[:20000].abs().max() < 3e-7
    assert (actual / expected - 1)[20000:20500].abs().max() < 1e-6
    assert actual[20500:-3].abs().max() <= 1.001
    assert actual[-3:].isnan().all()


def test_reference_sin_conv_on_two_taps_matches_closed_form():
    x, weight = torch.tensor([[[1.0, 10.0]]]), torch.tensor([[[0.5, 1.5]]])
    amplitude, frequency, phase = torch.tensor([[3], [2], [1]])
    y = reference.sin_conv(x, weight, amplitude=amplitude, frequency=frequency, phase=phase)
    assert y.item() == pytest.approx(3 * 0.9092974268 + 30 * -0.7568024953)  # sin 2 and sin 4


@pytest.mark.parametrize("in_channels", [1, 32], ids=["fused", "unfused"])
def test_sin_conv_under_autocast_computes_angle_in_float32(backend, in_channels):
    x, weight = randn(2, in_channels, 6, 6), 3 + randn(8, in_channels, 3, 3) / 10
    frequency = torch.full((8,), 30.0).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = sk.sin_conv(x, weight, frequency=frequency)
    assert y.dtype == torch.bfloat16
    assert_close(y, reference.sin_conv(x.bfloat16(), weight, frequency=frequency), 2e-2)


@pytest.mark.triton
def test_sin_conv_with_cudnn_tf32_flag_has_matching_precision():
    x, weight = randn(2, 3, 8, 8), randn(8, 3, 3, 3)
    expected = reference.sin_conv(x, weight)
    with sk.backend("triton"):
        assert_close(sk.sin_conv(x, weight), expected, 2e-5)
        torch.backends.cudnn.allow_tf32 = True
        assert 1e-4 < (sk.sin_conv(x, weight) - expected).norm() / expected.norm() < 4e-3


@settings(max_examples=15)
@given(st.data())
def test_single_channels_last_volume_matches_conv3d_and_keeps_its_layout(data):
    def draw_per_axis(minimum, maximum):
        return data.draw(st.tuples(*[st.integers(minimum, maximum)] * 3))

    groups = data.draw(st.integers(1, 2))
    options = draw_per_axis(1, 2), draw_per_axis(0, 2), draw_per_axis(1, 2), groups
    x = torch.randn(1, 2 * groups, *draw_per_axis(5, 7)).to(memory_format=torch.channels_last_3d)
    weight, bias = torch.randn(4, 2, *draw_per_axis(1, 3)), torch.randn(4)
    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    y, expected = sk.sin_conv(*inputs, *options), torch.conv3d(x, weight.sin(), bias, *options)
    assert y.is_contiguous(memory_format=torch.channels_last_3d)
    grad = torch.randn(y.shape)
    results, expected_results = ((each, *torch.autograd.grad(each, inputs, grad)) for each in (y, expected))
    for result, expected_result in zip(results, expected_results, strict=True):
        assert_close(result, expected_result, 2e-5)
