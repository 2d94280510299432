"""Training steps replayed from graphs: CUDA graphs if there is a GPU, and otherwise their mock."""

import copy
import functools
import importlib.util
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sinbasis_kernels as sk
from sinbasis.config import MODELS, SEGMENTERS
from sinbasis.models import Architecture, build_network
from sinbasis.models.sonicnet import SonicNet
from sinbasis.training import graphs
from sinbasis.training.optimizer import build_optimizer
from sinbasis.training.steps import AUTOCAST_DTYPES, GraphedSteps

from ..harness.compare import DEVICE
from ..harness.mock_graphs import CaptureChecker, install_mock_graphs

# The rest need timm, or have the same layers as one of these.
FAMILY_MODELS = "sin-cnn", "sin-vit", "sin-capsule", "sonic", "sonic-hybrid", "fourier-cnn", "fno", "siren"
STEP_COUNT = graphs.WARMUP_CALL_COUNT + 3
# A GPU accumulates some gradients with atomics. Without that, a replay is bit-identical to an eager call.
LOSS_TOLERANCE = 0 if DEVICE == "cpu" else 2e-2

pytestmark = pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")


@pytest.fixture(autouse=True)
def mock_cuda(monkeypatch):
    return install_mock_graphs(monkeypatch) if DEVICE == "cpu" else None


class Classifier(nn.Module):
    """Has dropout before `network`, and counts the calls that run its Python code."""

    def __init__(self, network):
        super().__init__()
        self.network, self.call_count = network.to(memory_format=torch.channels_last), 0

    def compute_losses(self, x, y, *spacing):
        self.call_count += 1
        logits = self.network(F.dropout(x, 0.25, self.training), *spacing)
        return F.cross_entropy(logits.float(), y, reduction="none", label_smoothing=0.1)


def build_classifier(name, outputs=(3,)):
    architecture = Architecture(name, (2, 8, 12), outputs, 4, 2, tunable=name.startswith(("sin-", "fourier")))
    return Classifier(build_network(architecture)).to(DEVICE)


def make_batches(count, size=(8, 12), target_size=(), extras=()):
    return [(torch.randn(4, 2, *size), torch.randint(3, (4, *target_size)), *extras) for _ in range(count)]


def run_eagerly(model, batches, precision, scaler):
    """Return the results of `run_graphed`, from the usual loop. The learning rates are exact in float32."""
    optimizer, losses, dtype = build_optimizer(model.parameters(), 1e-2, True), [], AUTOCAST_DTYPES[precision]
    autocast = functools.partial(torch.autocast, DEVICE, dtype, enabled=dtype is not None)
    for index, batch in enumerate(batches):
        batch = [tensor.to(DEVICE) for tensor in batch]
        torch.manual_seed(index // 2)
        optimizer.param_groups[0]["lr"] = (index + 1) / 4096
        with autocast():
            loss = model.train().compute_losses(*batch).mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        with autocast(), torch.no_grad():
            losses += [loss.item(), model.eval().compute_losses(*batch).mean().item()]
    return losses


def run_graphed(model, batches, precision, scaler):
    """Alternate training and validation steps, and return the loss of each."""
    optimizer, losses = build_optimizer(model.parameters(), 1e-2, True), []
    steps = GraphedSteps(model, {"train": None, "val": None}, optimizer, precision, scaler)
    for index, batch in enumerate(batches):
        torch.manual_seed(index // 2)
        model.train()
        steps.run_training_step(batch, (index + 1) / 4096)
        model.eval()
        losses += [steps.loss_sum.item(), steps.run_validation_step(batch).mean().item()]
        steps.loss_sum.zero_()
    return losses


def assert_replay_matches_eager(model, batches, precision="float32", initial_scale=2.0**16):
    """Return the graphed run's gradient scaler."""
    reference = copy.deepcopy(model)
    reference_scaler, scaler = (
        torch.amp.GradScaler(DEVICE, initial_scale, growth_interval=2, enabled=precision == "float16")
        for _ in range(2)
    )
    expected = run_eagerly(reference, batches, precision, reference_scaler)
    assert run_graphed(model, batches, precision, scaler) == pytest.approx(
        expected, rel=LOSS_TOLERANCE, abs=0
    )
    assert model.call_count < reference.call_count
    assert scaler.state_dict() == reference_scaler.state_dict()
    tolerance = 0 if DEVICE == "cpu" else 2e-2  # Adam moves a weight whose gradient is noise by its rate.
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=tolerance, atol=tolerance)
    return scaler


@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_replay_for_each_model_family_matches_eager_steps(name):
    assert_replay_matches_eager(build_classifier(name), make_batches(STEP_COUNT))


@pytest.mark.parametrize("name", ["sin-cnn", "sonic"])
def test_replay_in_bfloat16_matches_eager_steps(name):
    assert_replay_matches_eager(build_classifier(name), make_batches(STEP_COUNT), "bfloat16")


def test_replay_in_float16_skips_overflowing_steps_and_lowers_the_scale():
    model, batches = build_classifier("cnn"), make_batches(STEP_COUNT + 3)
    scaler = assert_replay_matches_eager(model, batches, "float16", initial_scale=2.0**24)
    assert 2.0 ** (24 - len(batches)) < scaler.get_scale() < 2.0 ** (24 - graphs.WARMUP_CALL_COUNT)


def test_replay_with_alternating_shapes_and_changing_spacing_matches_eager_steps():
    model = Classifier(SonicNet(2, 3, strides=[(2, 2)], width=2)).to(DEVICE)
    batches = [
        make_batches(1, size, size, extras=[0.5 + torch.rand(2)])[0]
        for size in [(8, 12), (4, 12)] * (graphs.WARMUP_CALL_COUNT + 2)
    ]
    assert_replay_matches_eager(model, batches)


@pytest.mark.gpu
@pytest.mark.parametrize("backend_name", ["torch", "auto", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.parametrize("name", ["sin-cnn", "sin-capsule", "sonic-hybrid"])
def test_cuda_graph_with_each_backend_matches_eager_steps(name, backend_name):
    with sk.backend(backend_name):
        assert_replay_matches_eager(build_classifier(name), make_batches(STEP_COUNT), "bfloat16")


@pytest.mark.gpu
def test_cuda_graph_of_a_compiled_network_matches_eager_steps():
    torch.compiler.reset()
    model = build_classifier("sin-cnn")
    model.network.compile()  # A deep copy is not compiled.
    assert_replay_matches_eager(model, make_batches(STEP_COUNT))


@pytest.mark.parametrize("name", [name for name in MODELS if name not in (*SEGMENTERS, "sonic-resnet50")])
def test_gpu_code_path_of_each_model_neither_synchronizes_nor_copies_from_the_host(name):
    """A tensor on the meta device takes the branches for a GPU, and has no value to read."""
    if "resnet" in name and not importlib.util.find_spec("timm"):
        pytest.skip("needs timm")
    outputs = (3, 8, 12) if name in ("sin-cnn", "sonic-hybrid", "fno") else (3,)
    model = build_classifier(name, outputs).to("meta")
    x, y = (tensor.to("meta") for tensor in make_batches(1, target_size=outputs[1:])[0])
    with CaptureChecker("meta"):
        model.compute_losses(x, y).mean().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def run_until_captured(function):
    runner, x = graphs.GraphRunner(torch.device(DEVICE)), torch.ones(3)
    return [runner.run_function(function, [x]) for _ in range(graphs.WARMUP_CALL_COUNT + 1)]


def assert_device_is_usable():
    torch.manual_seed(1)
    expected = torch.rand(3, device=DEVICE)
    torch.manual_seed(1)
    assert torch.equal(run_until_captured(torch.rand_like)[0], expected)
    if DEVICE == "cuda":
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        assert torch.cuda.get_sync_debug_mode() == 0
        torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * x.sum().item(), "synchroniz"),
        (lambda x: x[x > 0], "synchroniz"),
        (lambda x: x + torch.tensor([1, 2, 3], device=x.device), "synchroniz|cop(y|ies)"),
        (lambda x: x * random.random(), "random numbers on the CPU"),
        (lambda x: x * np.random.rand(), "random numbers on the CPU"),
    ],
    ids=["item", "mask", "copy", "python-rng", "numpy-rng"],
)
def test_capture_of_an_uncapturable_function_raises_its_cause_and_leaves_the_device_usable(function, message):
    with pytest.raises(graphs.CaptureError, match=message):
        run_until_captured(function)
    assert_device_is_usable()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * int(torch.randint(4, ())),
        lambda x: (torch.rand_like(x), torch.cuda.current_stream().query()),
    ],
    ids=["torch-rng", "invalidated"],
)
def test_cuda_capture_that_torch_does_not_refuse_raises_and_leaves_the_device_usable(function):
    with pytest.raises(graphs.CaptureError):
        run_until_captured(function)
    assert_device_is_usable()


def test_replay_keeps_python_values_of_the_capture():
    """This also shows that the mock would reveal such a value in a training step."""
    factors = iter(range(100))
    runner, function = graphs.GraphRunner(torch.device(DEVICE)), lambda x: x * next(factors)
    results = [runner.run_function(function, [torch.tensor(float(x))]).item() for x in range(6)]
    assert results == [x * min(x, graphs.WARMUP_CALL_COUNT) for x in range(6)]


def test_host_rng_states_for_a_gpu_include_the_cpu_generator_of_torch():
    states = graphs._serialize_host_rng_states(torch.device("cuda"))
    assert graphs._serialize_host_rng_states(torch.device("cuda")) == states
    torch.randint(4, ())
    assert graphs._serialize_host_rng_states(torch.device("cuda")) != states


def test_runner_past_the_graph_limit_runs_new_shapes_eagerly(monkeypatch, capsys):
    monkeypatch.setattr(graphs, "MAX_GRAPH_COUNT", 1)
    runner, total, lengths = graphs.GraphRunner(torch.device(DEVICE)), torch.zeros((), device=DEVICE), []

    def accumulate_values(x):
        lengths.append(len(x))
        total.add_(x.sum())

    for value in range(30):
        for length in (1, 2):
            runner.run_function(accumulate_values, [torch.full([length], float(value))])
    assert total.item() == 3 * sum(range(30))
    assert (lengths.count(1), lengths.count(2)) == (graphs.WARMUP_CALL_COUNT + 1, 30)
    assert capsys.readouterr().err.count("Reached 1 CUDA graphs") == 1


@pytest.mark.parametrize("is_saved_capturable", [False, True])
def test_optimizer_loading_the_other_kind_of_state_keeps_its_settings_and_strides(is_saved_capturable):
    saved_layer = nn.Conv2d(2, 3, 3, device=DEVICE)
    layer = copy.deepcopy(saved_layer).to(memory_format=torch.channels_last)
    saved_optimizer = build_optimizer(saved_layer.parameters(), 0, is_saved_capturable)
    optimizer = build_optimizer(layer.parameters(), 0, not is_saved_capturable)
    settings, x = optimizer.state_dict()["param_groups"], torch.randn(2, 2, 5, 5, device=DEVICE)
    if is_saved_capturable:
        saved_optimizer.param_groups[0]["lr"] = torch.tensor(settings[0]["lr"], device=DEVICE)

    def run_step(layer, optimizer):
        optimizer.zero_grad()
        layer(x).square().sum().backward()
        optimizer.step()

    run_step(saved_layer, saved_optimizer)
    layer.load_state_dict(saved_layer.state_dict())
    state_dict = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), saved_optimizer.state_dict()
    )
    optimizer.load_state_dict(state_dict)
    assert optimizer.state_dict()["param_groups"] == settings
    assert optimizer.state[layer.weight]["exp_avg_sq"].stride() == layer.weight.stride()
    run_step(saved_layer, saved_optimizer)
    run_step(layer, optimizer)
    torch.testing.assert_close(layer.state_dict(), saved_layer.state_dict())
