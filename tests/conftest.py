"""Kernels run on the GPU if there is one, and otherwise in Triton's interpreter, with strict checks."""

import gc
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

HAS_TRITON = importlib.util.find_spec("triton") is not None

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Deterministic mode requires it.
if HAS_TRITON and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from .harness import interpreter

    interpreter.patch_interpreter()
gc.set_threshold(50_000)  # The interpreter and Dynamo allocate millions of small objects.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# Shrinking is disabled, because it takes minutes in the interpreter.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="compile for every architecture, dtype and layout"
    )
    parser.addoption(
        "--archs", default="90", help="the compute capabilities to compile for, such as 89,90,90-legacy"
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        forces_triton = hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton"
        if (forces_triton or item.get_closest_marker("triton")) and not HAS_TRITON:
            item.add_marker(pytest.mark.skip(reason="needs Triton"))


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """Exit the worker if a kernel fault has corrupted its CUDA context, so that xdist starts another."""
    if report.failed and "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(autouse=True)
def _reset_global_state(monkeypatch, tmp_path):
    from sinbasis_kernels.runtime import launch_cache

    launch_cache.clear_launch_plans()  # Cached plans would outlive a test's patches.
    torch.manual_seed(0)
    monkeypatch.setenv("SINBASIS_CACHE", str(tmp_path / "cache"))
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # Attribute an asynchronous fault to the test that launched the kernel.


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    """Run the test once with each backend forced."""
    import sinbasis_kernels as sk

    with sk.backend(request.param):
        yield request.param
