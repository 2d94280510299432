"""The choice between wgmma and mma.sync, and what `explain` and `doctor` say about it."""

import pytest
import torch

import sinbasis_kernels as sk
from sinbasis import cli
from sinbasis_kernels.runtime import assembler

pytestmark = pytest.mark.triton


@pytest.fixture
def select_ptxas(monkeypatch, tmp_path):
    """Point Triton at a script that prints the given version, on a mock H100."""
    monkeypatch.delenv("DISABLE_MMA_V3", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))

    def select(version):
        path = tmp_path / "ptxas"
        path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V{version}.1'\n")
        path.chmod(0o755)
        monkeypatch.setenv(assembler.find_assembler().path_variable, str(path))

    return select


def describe_instructions():
    return assembler.describe_tensor_core_instructions(torch.device("cuda"))


@pytest.mark.parametrize("version", ["13.3", "13.10", "14.0"])
def test_fixed_ptxas_enables_wgmma(select_ptxas, version):
    select_ptxas(version)
    assert describe_instructions() == f"Triton kernels use wgmma, assembled by ptxas {version}"


@pytest.mark.parametrize("version", ["12.8", "12.9", "13.2"])
def test_faulty_ptxas_disables_wgmma_and_names_the_remedy(select_ptxas, version):
    select_ptxas(version)
    assert describe_instructions().startswith(
        f"Triton kernels use mma.sync: ptxas {version} miscompiles wgmma"
    )
    assert (
        f"set {assembler.find_assembler().path_variable} to a ptxas of CUDA 13.3 or later"
        in describe_instructions()
    )


def test_disable_mma_v3_disables_wgmma(select_ptxas, monkeypatch):
    select_ptxas("13.4")
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    assert "mma.sync: DISABLE_MMA_V3 is set" in describe_instructions()


def test_unknown_ptxas_disables_wgmma(select_ptxas, monkeypatch):
    select_ptxas("13.4")
    monkeypatch.delattr("triton.backends.nvidia.compiler.get_ptxas")
    assert "mma.sync: the version of Triton's ptxas is unknown" in describe_instructions()


def test_other_devices_have_no_description(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    assert describe_instructions() is None
    assert sk.explain(sk.Sonic1d(1, 1), torch.randn(1, 4)).tensor_core_instructions is None


@pytest.mark.gpu
def test_explain_and_doctor_name_the_instructions(capsys):
    if not (expected := describe_instructions()):
        pytest.skip("needs compute capability 9.0")
    assert expected in str(sk.explain(sk.Sonic1d(1, 1, device="cuda"), torch.randn(1, 4, device="cuda")))
    assert cli.main(["doctor"]) == 0
    assert expected in capsys.readouterr().out
