"""Every configuration that `sk.autotune` offers computes the right values, in the same layouts."""

import itertools

import pytest
import torch

import sinbasis_kernels as sk
from sinbasis.profiling import baselines
from sinbasis_kernels.runtime import kernel_config, stages

from ..harness.compare import DEVICE, assert_layer_matches
from ..harness.tuning_cases import TUNING_CASES, build_case, compile_stage_calls

pytestmark = pytest.mark.triton


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        dtypes = [torch.float32] + [torch.bfloat16, torch.float16] * metafunc.config.getoption("thorough")
        metafunc.parametrize("dtype", dtypes, ids=str)


@pytest.fixture(autouse=True)
def use_one_multiprocessor(monkeypatch):
    """In the interpreter, small inputs then have enough tiles for the number of programs to matter."""
    from sinbasis_kernels.triton_utils import device

    monkeypatch.setattr(device, "INTERPRETER_PROPERTIES", device.INTERPRETER_PROPERTIES._replace(sm_count=1))


def list_configs(call):
    return [candidate.config for candidate in call.candidates if candidate.backend == "triton"]


@pytest.mark.skipif(DEVICE == "cuda", reason="the number of multiprocessors determines the configurations")
def test_compile_candidates_on_tuning_cases_offers_every_variation():
    calls = [
        call
        for name in TUNING_CASES
        for call in compile_stage_calls(*build_case(name, DEVICE, torch.float32))
    ]
    assert [call.failures for call in calls if call.failures] == []
    tunable_stages = {call.stage.name for call in calls if len(list_configs(call)) > 1}
    assert {call.stage.name for call in calls} - tunable_stages == {"shift backward", "sine weight backward"}
    offered = {config._replace(method="") for call in calls for config in list_configs(call)}
    assert offered == set(kernel_config.VARIATIONS)


@pytest.mark.slow
@pytest.mark.parametrize("name", TUNING_CASES)
def test_layer_with_each_offered_config_matches_reference(monkeypatch, name, dtype):
    """Each stage starts at another configuration, so forward and backward stages use different ones."""
    layer, x = build_case(name, DEVICE, dtype)
    configs = {call.stage: list_configs(call)[1:] for call in compile_stage_calls(layer, x)}
    config_cycles = {
        stage: itertools.islice(itertools.cycle(stage_configs), index, None)
        for index, (stage, stage_configs) in enumerate(configs.items())
    }

    def select_next_config(stage, *_):
        return stages.BackendSelection("triton", "", next(config_cycles[stage], kernel_config.DEFAULT_CONFIG))

    monkeypatch.setattr(stages.Stage, "_select_backend", select_next_config)
    monkeypatch.setenv("SINBASIS_REPLAY", "0")
    grad_mask = baselines.get_tie_free_mask(layer, x, dtype) if isinstance(layer, baselines.Block) else 1
    with sk.backend("triton"):
        for _ in range(max(map(len, configs.values()))):
            assert_layer_matches(layer, x, grad_mask)
