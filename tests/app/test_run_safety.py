"""Commands under concurrent access, killed processes, full disks and cluster schedulers."""

import contextlib
import csv
import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import sinbasis
from sinbasis import InputError, runs
from sinbasis.data import store
from sinbasis.training.module import TrainingModule
from sinbasis.utils import atomic_io, outputs

from .test_training import assert_same_run

OPTIONS = {"model": "cnn", "data": "fringes", "samples": 40, "size": 8, "width": 4, "depth": 1, "epochs": 2}
OPTIONS |= {"device": "cpu"}
RUN_FILENAMES = {"config.json", "curves.png", "metrics.json", "samples.json", "weights.safetensors"}
FIXTURE_DIRECTORY = Path(__file__).parent
SLURM_VARIABLES = {
    "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "job.sh", "SLURM_NTASKS": "4", "SLURM_NNODES": "1",
    "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0",
}  # fmt: skip


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A run of `OPTIONS`, beside an input file named new.npy."""
    directory = tmp_path_factory.mktemp("finished")
    np.save(directory / "new.npy", np.eye(8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SINBASIS_CACHE", str(directory / "cache"))
        sinbasis.train(**OPTIONS, out=directory / "run")
    return directory / "run"


@pytest.fixture(params=["evaluate", "export", "predict"])
def run_command(request, finished_run):
    """A function that applies one command to `finished_run`, with the given output path."""
    return {
        "evaluate": lambda out: sinbasis.evaluate(finished_run, out=out, samples=2, attacks=False),
        "export": lambda out: sinbasis.export(finished_run, out),
        "predict": lambda out: sinbasis.predict(finished_run, finished_run.parent / "new.npy", out),
    }[request.param]


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Make the operating system fail every write past `byte_count`, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def fail_write_of(filename):
    """Make the atomic write of `filename` fail with ENOSPC."""

    def synchronize_file(descriptor):
        if Path(os.readlink(f"/proc/self/fd/{descriptor}")).name.startswith(f".{filename}."):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        mock.patch.object(os, "fsync", synchronize_file),
        pytest.raises(OSError, match=f"cannot write to .*{filename}: No space left"),
    ):
        yield


def kill_inside(context, directory):
    """Run a process in `directory` that is killed in the body of `with context`, in which `file` is bound."""
    script = f"""
import os, pathlib, signal
from sinbasis.utils.atomic_io import atomic_write
from sinbasis.utils.outputs import *
with {context} as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=directory).returncode == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:.*multi-threaded")
def test_train_with_gpu_loader_settings_forks_workers_and_matches_cpu_run(finished_run, tmp_path):
    start_methods = []

    def build_gpu_dataloader(self, split_name, build_dataloader=TrainingModule._build_dataloader):
        with mock.patch.object(self, "streams_to_gpu", True):
            dataloader = build_dataloader(self, split_name)
        start_methods.append(dataloader.multiprocessing_context.get_start_method())
        return dataloader

    with mock.patch.object(TrainingModule, "_build_dataloader", build_gpu_dataloader):
        sinbasis.train(**OPTIONS, out=tmp_path / "run")
    assert set(start_methods) == {"fork"}
    assert_same_run(finished_run, tmp_path / "run")


@pytest.mark.slow
def test_unguarded_script_with_gpu_loader_settings_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import sinbasis
from unittest import mock
from sinbasis.training.module import TrainingModule

def build_gpu_dataloader(self, split_name, build_dataloader=TrainingModule._build_dataloader):
    with mock.patch.object(self, "streams_to_gpu", True):
        return build_dataloader(self, split_name)

TrainingModule._build_dataloader = build_gpu_dataloader
print("script started", flush=True)
sinbasis.train(**{OPTIONS}, out="run")
""")
    stdout = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True, timeout=300)
    assert stdout.count("script started") == 1
    assert runs.is_finished(tmp_path / "run")


@pytest.mark.parametrize(
    "variables",
    [
        SLURM_VARIABLES,
        SLURM_VARIABLES | {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_NTASKS_PER_NODE": "2"},
        {"LSB_JOBID": "7", "LSB_DJOB_RANKFILE": "missing", "JSM_NAMESPACE_LOCAL_RANK": "1"}
        | {"JSM_NAMESPACE_SIZE": "4", "JSM_NAMESPACE_RANK": "1"},
        {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "1", "PMI_SIZE": "4", "PMI_RANK": "1"},
        {"KUBERNETES_PORT": "1", "WORLD_SIZE": "4", "RANK": "1", "LOCAL_RANK": "1"},
    ],
    ids=["sbatch", "srun", "lsf", "mpi", "kubeflow"],
)
def test_train_in_cluster_environment_matches_plain_run(finished_run, tmp_path, monkeypatch, variables):
    monkeypatch.chdir(tmp_path)
    Path("hpc_ckpt_1.ckpt").write_text("the checkpoint of another Lightning job")
    with mock.patch.dict(os.environ, variables):
        sinbasis.train(**OPTIONS, out="run")
    assert_same_run(finished_run, tmp_path / "run")


@pytest.mark.slow
def test_torchrun_inside_slurm_trains_on_two_ranks(tmp_path):
    atomic_io.write_json(tmp_path / "options.yaml", OPTIONS)
    command = "-m torch.distributed.run --standalone --nproc-per-node 2 -m sinbasis train"
    arguments = "--config", tmp_path / "options.yaml", "--out", tmp_path / "run"
    environment = os.environ | SLURM_VARIABLES
    subprocess.run([sys.executable, *command.split(), *arguments], env=environment, check=True, timeout=300)
    assert runs.load(tmp_path / "run")[1]["processes"] == 2
    assert outputs.LOCK_FILENAME not in os.listdir(tmp_path / "run")


def test_train_on_directory_of_running_training_is_refused(finished_run, tmp_path):
    def start_second_trainings(_module):
        for options in (OPTIONS, OPTIONS | {"resume": True}, {"resume": True}):
            with pytest.raises(InputError, match="another process is writing"):
                sinbasis.train(**options, out=tmp_path / "run")

    with mock.patch.object(TrainingModule, "on_train_end", autospec=True) as on_train_end:
        on_train_end.side_effect = start_second_trainings
        sinbasis.train(**OPTIONS, out=tmp_path / "run")
    on_train_end.assert_called_once()
    assert_same_run(finished_run, tmp_path / "run")
    assert not list((tmp_path / "run").glob(".*"))


@pytest.mark.slow
def test_resume_of_running_process_is_refused_until_it_is_killed(finished_run, tmp_path):
    script = f"""
import sys, sinbasis, torch
from sinbasis.training.module import TrainingModule
torch.set_num_threads({torch.get_num_threads()})  # The order of a sum depends on it.
TrainingModule.on_train_end = lambda self: (print("paused", flush=True), sys.stdin.read())
sinbasis.train(**{OPTIONS}, out=sys.argv[1])
"""
    command = [sys.executable, "-c", script, tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert "paused\n" in process.stdout
        with pytest.raises(InputError, match="another process is writing"):
            sinbasis.train(out=tmp_path / "run", resume=True)
        process.kill()
    sinbasis.train(out=tmp_path / "run", resume=True, device="cpu")
    assert_same_run(finished_run, tmp_path / "run")
    assert not list((tmp_path / "run").glob(".*"))


def test_command_on_locked_output_is_refused(run_command, tmp_path, request):
    lock_output = outputs.lock_new_file if "predict" in request.node.name else outputs.stage_directory
    with lock_output(tmp_path / "out"), pytest.raises(InputError, match="another process is writing"):
        run_command(tmp_path / "out")


def test_evaluate_with_locked_default_directory_uses_next_one(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    with outputs.stage_directory(run / "evaluation"):
        report = sinbasis.evaluate(run, samples=2, attacks=False)
    assert report["folder"] == str(run / "evaluation-2")
    assert [path.name for path in run.glob("evaluation*")] == ["evaluation-2"]


@pytest.mark.slow
def test_commands_after_killed_writers_succeed_and_remove_leftovers(finished_run, tmp_path):
    context = "stage_directory(Path('out')) as staging, lock_new_file(Path('a.csv'))"
    kill_inside(f"{context}, atomic_write(staging / 'plot.png'), atomic_write(Path('a.csv'))", tmp_path)
    assert len(list(tmp_path.rglob(".*"))) == 5
    sinbasis.predict(finished_run, finished_run.parent / "new.npy", tmp_path / "a.csv")
    sinbasis.evaluate(finished_run, out=tmp_path / "out", samples=2, attacks=False)
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.slow
def test_store_directory_after_killed_simulation_keeps_only_active_partial_file():
    directory = store.get_store_directory()
    kill_inside("atomic_write(Path('killed.bin'))", directory)
    assert len(os.listdir(directory)) == 1
    with atomic_io.atomic_write(directory / "active.bin") as file:
        file.write(bytes(100_000))
        store.get_store_directory()
    assert os.listdir(directory) == ["active.bin"]


def test_resume_of_finished_run_removes_lock_file_and_checkpoint(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    for filename in (outputs.LOCK_FILENAME, runs.CHECKPOINT_FILENAME):
        (run / filename).touch()
    assert sinbasis.train(out=run, resume=True) == atomic_io.read_json(run / runs.METRICS_FILENAME)
    assert sorted(os.listdir(run)) == sorted(os.listdir(finished_run))


def test_predict_and_finished_resume_write_nothing_to_run_directory(finished_run, tmp_path):
    """Permissions do not bind root, so the modification time stands in for a read-only directory."""
    run = shutil.copytree(finished_run, tmp_path / "run")
    os.utime(run, (0, 0))
    sinbasis.predict(run, finished_run.parent / "new.npy", tmp_path / "a.csv")
    sinbasis.train(out=run, resume=True)
    assert run.stat().st_mtime == 0


@pytest.mark.parametrize("filename", sorted(RUN_FILENAMES | {runs.CHECKPOINT_FILENAME}))
def test_resume_after_full_disk_at_any_write_matches_uninterrupted_run(finished_run, tmp_path, filename):
    with fail_write_of(filename):
        sinbasis.train(**OPTIONS, out=tmp_path / "run")
    sinbasis.train(**OPTIONS, out=tmp_path / "run", resume=True)
    assert_same_run(finished_run, tmp_path / "run")
    assert sorted(os.listdir(tmp_path / "run")) == sorted(os.listdir(finished_run))


def test_train_on_files_of_failed_start_starts_new_run(finished_run, tmp_path):
    (run := tmp_path / "run").mkdir()
    for filename in (
        runs.DETAILS_FILENAME,
        runs.SAMPLES_FILENAME,
        outputs.LOCK_FILENAME,
        ".config.json.0123abcd.partial",
    ):
        (run / filename).write_text("{")
    with pytest.raises(InputError, match="to start the run, pass all its options"):
        sinbasis.train(out=run, resume=True)
    sinbasis.train(**OPTIONS, out=run)
    assert sorted(os.listdir(run)) == sorted(os.listdir(finished_run))


def test_train_with_users_own_samples_file_in_output_directory_keeps_it(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / runs.SAMPLES_FILENAME).write_text("mine")
    with pytest.raises(InputError, match="is not an empty directory"):
        sinbasis.train(**OPTIONS, out=tmp_path / "run")
    assert (tmp_path / "run" / runs.SAMPLES_FILENAME).read_text() == "mine"


def test_checkpoint_write_that_fails_midway_raises_os_error(finished_run, tmp_path, monkeypatch):
    monkeypatch.setenv("SINBASIS_CACHE", str(finished_run.parent / "cache"))
    with pytest.raises(OSError, match=r"cannot write to .*checkpoint\.pt"), limit_file_size(8000):
        sinbasis.train(**OPTIONS, out=tmp_path / "run")


def test_command_on_full_disk_names_file_and_leaves_nothing(run_command, finished_run, tmp_path, monkeypatch):
    monkeypatch.setenv("SINBASIS_CACHE", str(finished_run.parent / "cache"))
    run_command(tmp_path / "first")  # The libraries write their own caches on first use.
    with pytest.raises(OSError, match=r"cannot write to .*second"), limit_file_size(20):
        run_command(tmp_path / "second")
    assert os.listdir(tmp_path) == ["first"]


def test_predict_of_images_on_full_disk_leaves_nothing_and_retry_lists_final_paths(tmp_path):
    images = np.random.default_rng(0).random((20, 8, 8), np.float32)
    np.savez(tmp_path / "data.npz", x=images, y=1 - images)
    sinbasis.train(model="cnn", data=tmp_path / "data.npz", out=tmp_path / "run", width=4, depth=1, epochs=1)
    np.save(tmp_path / "new.npy", images[0])
    arguments = tmp_path / "run", tmp_path / "new.npy", tmp_path / "out"
    with fail_write_of("predictions.csv"):
        sinbasis.predict(*arguments)
    assert not (tmp_path / "out").exists()
    with pytest.raises(OSError, match=r"cannot write to .*new\.npy"), limit_file_size(300):
        sinbasis.predict(*arguments)
    (row,) = sinbasis.predict(*arguments)
    assert row["prediction"] == str(tmp_path / "out" / "new.npy")
    assert list(csv.DictReader((tmp_path / "out" / "predictions.csv").read_text().splitlines())) == [row]
    assert sorted(os.listdir(tmp_path / "out")) == ["new.npy", "predictions.csv"]


def test_resume_of_format_1_returns_metrics_or_names_cause(tmp_path):
    run = shutil.copytree(FIXTURE_DIRECTORY / "format-1", tmp_path / "run")
    assert sinbasis.train(out=run, resume=True)["test_accuracy"] == 0.9921875
    (run / runs.METRICS_FILENAME).unlink()
    with pytest.raises(InputError, match="unfinished run of format 1"):
        sinbasis.train(out=run, resume=True)


def test_write_csv_escapes_formula_like_text_and_keeps_numbers(tmp_path):
    texts = [
        "-inf",
        "+nan",
        "-Infinity",
        "-1_000",
        "-1e999",
        "-١",
        "\t1",
        "\rx",
        " =1",
        "-1\n",
        "＝1",
        "@a",
        "-",
    ]
    unchanged_cells = ["-1", "+2.5", "-.5e-3", "-3.", "inf", "a-b", "", -1, -2.5e-9, np.float32(-0.5)]
    atomic_io.write_csv(tmp_path / "a.csv", [texts, unchanged_cells])
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [[f"'{text}" for text in texts], list(map(str, unchanged_cells))]


def test_path_arguments_with_tilde_refer_to_home_directory(images_run, tmp_path, monkeypatch):
    home = shutil.copytree(images_run.parent, tmp_path / "home")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    monkeypatch.setenv("HOME", str(home))
    atomic_io.write_json(home / "options.yaml", {"out": str(home / "run")})
    assert sinbasis.train("~/options.yaml", resume=True)["best_epoch"] >= 1
    assert runs.load("~/run")[1] == runs.load(images_run)[1]
    assert len(sinbasis.predict("~/run", ["~/data"], Path("~/a.csv"))) == 40
    sinbasis.evaluate("~/run", data="~/data", out="~/report", samples=2, attacks=False)
    sinbasis.export("~/run", "~/exported")
    assert all((home / name).is_file() for name in ("a.csv", "report/report.json", "exported/model.onnx"))
    assert not os.listdir()
