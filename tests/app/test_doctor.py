"""`sinbasis doctor`."""

import pytest
import torch

from sinbasis import cli, doctor
from sinbasis_kernels.runtime import extension
from sinbasis_kernels.sonic import torch_impl

from ..harness import emulator


def test_doctor_without_a_gpu_lists_the_missing_requirements(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(
        extension, "_import_extension", lambda: f"this build has none; {extension.BUILD_INSTRUCTIONS}"
    )
    assert cli.main(["doctor"]) == 0
    output = capsys.readouterr().out
    for part in (
        torch.__version__,
        "GPU: none",
        "torch: works",
        "triton: missing",
        "cuda: missing",
        "CUDA_HOME",
    ):
        assert part in output


@pytest.mark.triton
def test_doctor_self_test_passes_on_every_backend(monkeypatch, capsys):
    emulator.install_emulator(monkeypatch)
    monkeypatch.setattr(doctor, "_list_missing_requirements", lambda *_: [])
    assert cli.main(["doctor"]) == 0
    assert capsys.readouterr().out.count(": works, with a float32 error of") == 3


def test_doctor_fails_on_a_wrong_result(monkeypatch, capsys):
    inverse = torch_impl.invert_spectrum
    monkeypatch.setattr(
        torch_impl, "invert_spectrum", lambda *args, **kwargs: 1.01 * inverse(*args, **kwargs)
    )
    assert cli.main(["doctor"]) == 1
    assert "torch: FAILS: AccuracyError: the output is" in capsys.readouterr().out
