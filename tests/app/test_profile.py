"""`sinbasis profile`: what it reports, and what it refuses to time. No test judges a speed."""

import json

import pytest
import torch

import sinbasis_kernels as sk
from sinbasis.cli import main
from sinbasis.profiling import baselines, timing
from sinbasis.profiling.nnunet_baseline import PlainConvUNet
from sinbasis.profiling.profile import profile
from sinbasis_kernels.sonic import stages

from ..harness.compare import DEVICE, assert_close, randn


def test_profile_command_prints_a_table_and_writes_json_and_a_plot(tmp_path, capsys):
    workloads = ["sonic:2,4,2,6,7,8", "tunable-sine:2,1,4,3,1,9", "sonic-model:2,1,16"]
    workloads += [
        "sonic-1d:2,4,2,9",
        "sonic-stem:2,1,4,3,6",
        "sonic-depthwise:2,3,6",
        "global-filter:2,3,4,6",
        "sonic-block:2,8,2,6",
    ]
    stem = tmp_path / "new" / "v1.0"
    assert main(["profile", *workloads, "--no-compile", "--rounds", "2", "--out", str(stem)]) == 0
    results = json.loads((stem.parent / "v1.0.json").read_text())["results"]
    assert list(results) == [workload.replace(":", " ") for workload in workloads]
    for rows in results.values():
        assert [row["contender"] for row in rows] == ["sinbasis", "eager", "plain"] * 2
        assert all(row["median_ms"] > 0 and row["peak_bytes"] > 0 and row["roofline"] > 0 for row in rows)
        assert (rows[0]["graph_median_ms"] is not None) == (DEVICE == "cuda")
        assert rows[0]["route"]
    assert (stem.parent / "v1.0.png").read_bytes().startswith(b"\x89PNG")
    assert "sonic, forward+backward, wall clock, geometric mean" in capsys.readouterr().out


def test_profile_command_times_sonicnet_beside_nnunet(tmp_path):
    options = ["--no-compile", "--rounds", "2", "--out", str(tmp_path / "p")]
    assert main(["profile", "sonicnet-model:1,1,8", *options]) == 0
    (rows,) = json.loads((tmp_path / "p.json").read_text())["results"].values()
    assert [row["contender"] for row in rows if row["median_ms"]] == [
        "sinbasis",
        "eager",
        "plain",
        "nnunet",
    ] * 2


def test_nnunet_baseline_has_the_convolutions_of_dynunet():
    nets = pytest.importorskip("monai.networks.nets")
    strides = [(2, 2, 2)] * 4 + [(2, 2, 1)]
    with torch.device("meta"):
        baseline = PlainConvUNet(1, 3, (128, 128, 64))
        dynunet = nets.DynUNet(3, 1, 3, [3] * 6, [1, *strides], strides)
    actual, expected = (
        sorted(p.shape for p in net.parameters() if p.ndim == 5) for net in (baseline, dynunet)
    )
    assert actual == expected


@pytest.mark.slow
def test_profile_checks_and_times_the_compiled_contender():
    rows = profile(sk.SinConv1d(2, 2, 3, device=DEVICE), randn(2, 2, 9), ["compiled"], rounds=2)
    assert all(row.error < 2e-5 and row.median_ms > 0 for row in rows)


@pytest.mark.parametrize("stage", ["CORE", "CORE_BACKWARD"])
@pytest.mark.parametrize("workload", ["sonic:2,4,2,8", "sonic-model:2,1,8"])
def test_profile_command_does_not_time_a_wrong_result(monkeypatch, tmp_path, capsys, stage, workload):
    original_stage = getattr(stages, stage)

    def run_faulty_stage(*arguments):
        result = original_stage(*arguments)
        return result * 1.01 if stage == "CORE" else (result[0], result[1] * 1.01, *result[2:])

    monkeypatch.setattr(stages, stage, run_faulty_stage)
    options = ["--no-compile", "--dtype", "float32", "--rounds", "2", "--out", str(tmp_path / "p")]
    assert main(["profile", workload, *options]) == 1
    (rows,) = json.loads((tmp_path / "p.json").read_text())["results"].values()
    assert {row["contender"] for row in rows if row["median_ms"] is None} == {"sinbasis"}
    assert "not timed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("fft", "must be one of sonic"),
        ("sonic:2,4", "batch,channels,modes,size"),
        ("sine:a", "got 'a'"),
        ("sonic:0,1,1,1", "above 0"),
    ],
)
def test_profile_command_refuses_an_invalid_workload(workload, message, capsys):
    assert main(["profile", workload]) == 2
    assert message in capsys.readouterr().err


def test_plain_model_keeps_the_sine_function_and_the_sonic_shape():
    sine, sonic, x = (
        sk.SinConv2d(2, 3, 3, 2, 1, tunable=True),
        sk.Sonic2d(2, 3, stride=2),
        torch.randn(1, 2, 7, 8),
    )
    assert_close(baselines.make_plain_model(sine)(x), sine(x), 1e-6)
    assert baselines.make_plain_model(sonic)(x).shape == sonic(x).shape


def test_global_filter_baselines_accept_tokens():
    rows = profile(
        sk.GlobalFilter2d(3, (4, 6), device=DEVICE), randn(2, 24, 3), ["sinbasis", "eager", "plain"], 2
    )
    assert all(row.median_ms > 0 for row in rows)


def test_peak_bytes_counts_only_simultaneous_allocations():
    def allocate_two_then_one():
        torch.empty(1 << 18, device=DEVICE).clone()
        torch.empty(1 << 18, device=DEVICE)

    assert timing.measure_peak_bytes(allocate_two_then_one, torch.device(DEVICE)) == 2 << 20
