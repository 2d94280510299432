"""The GPU report's steps, rehearsed on a CPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench.gpu_report.records import read_records
from bench.gpu_report.steps import StepRunner

ROOT = Path(__file__).parent.parent


def test_step_runner_keeps_output_and_continues_after_a_timeout(tmp_path):
    runner = StepRunner(tmp_path / "report.txt", "", time_limit=60)
    runner.run("hangs", 1, ["sh", "-c", "echo partial; sleep 60"], {})
    runner.run("fails", 10, ["sh", "-c", "echo $A ${HOME-unset}; exit 3"], {"A": "set", "HOME": None})
    lines = [line.split(", in ")[0] for line in (tmp_path / "report.txt").read_text().splitlines()]
    assert lines == ["partial", "== hangs: timed out", "set unset", "== fails: FAILED with status 3"]
    assert runner.has_failure


def test_step_runner_starts_no_step_after_the_time_limit(tmp_path):
    runner = StepRunner(tmp_path / "report.txt", "", time_limit=0)
    runner.run("late", 10, ["touch", str(tmp_path / "started")], {})
    assert not (tmp_path / "started").exists()
    assert runner.has_failure


def test_tuning_step_prints_and_records_the_gain(tmp_path, monkeypatch, capsys):
    from bench.gpu_report import measurements, workers
    from sinbasis_kernels.tuning import TunedStage, TuningReport

    rows = [TunedStage("core", (1,), 1, "Triton", seconds, "CUDA", 1e-5, 2, {}) for seconds in (1e-5, 4e-5)]
    reports = [TuningReport((row,)) for row in rows]
    monkeypatch.setattr(measurements, "tune_workload", mock.Mock(side_effect=reports))
    monkeypatch.setattr(workers, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # The step enables it.
    assert workers.run_cases("tuning", workers.list_cases()[:2], tmp_path / "timings.jsonl")
    assert "gain over the defaults: 4.00×; geometric mean so far: 2.00×" in capsys.readouterr().out
    results = [record["results"]["tuned"] for record in read_records(tmp_path / "timings.jsonl")]
    assert [result["gain"] for result in results] == pytest.approx([1, 4])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the report has other workloads")
def test_report_records_timings_and_reruns_a_failed_test(tmp_path, monkeypatch):
    for variable in ("TRITON_INTERPRET", "PYTEST_XDIST_WORKER"):  # Both belong to this test process.
        monkeypatch.delenv(variable, raising=False)
    test_path = ROOT / "build" / "test_needs_mma_sync.py"  # Test IDs are relative to the checkout.
    test_path.parent.mkdir(exist_ok=True)
    test_path.write_text(
        "import os\n\ndef test_variable():\n    assert 'DISABLE_MMA_V3' in list(os.environ)\n"
    )
    options = ["--only", "^tests|backends", "--cases", "^sonic ", "--tests", test_path, "--out", tmp_path]
    assert subprocess.run([sys.executable, "-m", "bench.gpu_report", *options], cwd=ROOT).returncode == 1
    failures = read_records(tmp_path / "failures.jsonl")
    assert [record["step"] for record in failures] == [
        "tests",
        "tests, rerun without replay",
        "tests, rerun with Triton's ptxas",
    ]
    assert all(record["test"].endswith("::test_variable") for record in failures)
    (record,) = read_records(tmp_path / "timings.jsonl")
    assert all(record["results"][name]["wall_ms"] > 0 for name in ("auto", "torch", "eager", "plain"))
    assert "need a GPU" in record["results"]["triton"]["unsupported"]
