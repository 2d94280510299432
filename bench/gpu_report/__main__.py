"""The steps of the report, most valuable first."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from .records import read_records
from .steps import Environment, StepRunner

ROOT = Path(__file__).parent.parent.parent
PTXAS_VARIABLES = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"  # up to Triton 3.8, and from 3.9
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb", "line", "-p", "bench.gpu_report.pytest_plugin"]
PARALLEL = ["-n", "logical", "--maxprocesses", "16", "--dist", "worksteal", "--max-worker-restart", "64"]
# The compilation tests use no GPU, and the application's tests use it only through the operators.
GPU_TESTS = ["-m", "not slow", "--ignore=tests/app", "--ignore=tests/test_compilation.py"]
GPU_TESTS += ["--ignore=tests/runtime/test_extension.py", "--ignore=tests/test_docs.py"]
SHORT_TRAINING = "--model sin-cnn --data streaking --samples 1000 --size 64 --width 16 --epochs 3"
MAX_RERUN_COUNT = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_report")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "profile" / "gpu", help="results are appended here"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="the steps to run")
    parser.add_argument("--cases", default="", metavar="REGEX", help="the workloads to compile and time")
    parser.add_argument("--tests", nargs="+", default=[], metavar="PATH", help="the tests to run")
    parser.add_argument("--ptxas", type=Path, help="an assembler to use in place of Triton's own")
    parser.add_argument(
        "--train", action="append", metavar="OPTIONS", help="a `sinbasis train` run to compare"
    )
    parser.add_argument("--time-limit", type=float, default=570, metavar="SECONDS")
    arguments = parser.parse_args()
    if arguments.ptxas and not shutil.which(arguments.ptxas):  # Triton would silently use its own.
        parser.error(f"--ptxas must be an executable file; got {arguments.ptxas}")
    return arguments


class Report:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.output_directory = arguments, arguments.out.resolve()
        self.output_directory.mkdir(parents=True, exist_ok=True)
        self.runner = StepRunner(self.output_directory / "report.txt", arguments.only, arguments.time_limit)

    def run_step(self, name: str, timeout: float, *command: str | Path, **environment: str) -> None:
        if self.runner.is_selected(name):
            self.runner.run(name, timeout, list(map(str, command)), environment)

    def run_measurement(self, name: str, timeout: float, **environment: str) -> None:
        arguments = name, self.arguments.cases, self.output_directory / "timings.jsonl"
        self.run_step(
            name, timeout, sys.executable, "-m", "bench.gpu_report.workers", *arguments, **environment
        )

    def run_tests(self, name: str, timeout: float, **environment: str) -> None:
        """Run the tests, and then the failed ones with each assembler, without wgmma and without replay."""
        log_path = self.output_directory / "failures.jsonl"
        previous_count = len(read_records(log_path))
        environment |= {"SINBASIS_FAILURE_LOG": str(log_path), "SINBASIS_REPORT_STEP": name}
        self.run_step(name, timeout, *PYTEST, *PARALLEL, *GPU_TESTS, *self.arguments.tests, **environment)
        failed_tests = list(
            dict.fromkeys(record["test"] for record in read_records(log_path)[previous_count:])
        )
        variants: dict[str, Environment] = {
            "without wgmma": {"DISABLE_MMA_V3": "1"},
            "without replay": {"SINBASIS_REPLAY": "0"},
        }
        variants["with Triton's ptxas"] = dict.fromkeys(PTXAS_VARIABLES, None)
        if self.arguments.ptxas:
            variants["with --ptxas"] = dict.fromkeys(PTXAS_VARIABLES, str(self.arguments.ptxas))
        for variant, variables in variants.items() if failed_tests else ():
            step = f"{name}, rerun {variant}"
            command = [*PYTEST, *PARALLEL, *failed_tests[:MAX_RERUN_COUNT]]
            self.runner.run(step, 30, command, {**environment, **variables, "SINBASIS_REPORT_STEP": step})

    def run(self, scratch_directory: Path) -> None:
        python, site_directory = sys.executable, scratch_directory / "site"
        install = (
            "install",
            "-q",
            "--no-index",
            "--no-deps",
            "--no-build-isolation",
            "--target",
            site_directory,
        )
        self.run_step("build", 90, python, "-m", "pip", *install, ".")
        for extension in site_directory.glob(
            "sinbasis_kernels/_cuda.*"
        ):  # The other steps import the checkout.
            shutil.copy(extension, ROOT / "sinbasis_kernels")
        self.run_measurement("compile-triton", 120)
        self.run_step("doctor", 40, python, "-P", "-m", "sinbasis", "doctor")
        self.run_tests("tests", 240)
        self.run_measurement("backends", 200)
        # With its own cache, so that the later steps still measure the default configurations
        self.run_measurement("tuning", 120, SINBASIS_CACHE=str(scratch_directory / "tuned"))
        runs = self.arguments.train or [SHORT_TRAINING]
        output_path = self.output_directory / "training.jsonl"
        self.run_step("training", 300, python, "-m", "bench.gpu_report.training", output_path, *runs)
        self.run_measurement("kernels", 90)
        self.run_measurement("compile-inductor", 120)
        self.run_measurement("compiled", 200)
        self.run_tests("mma-sync", 240, DISABLE_MMA_V3="1")
        for tool in (
            "memcheck",
            "racecheck",
        ):  # Without torch's allocator, each tensor has bounds of its own.
            sanitizer = (
                "compute-sanitizer",
                "--tool",
                tool,
                "--error-exitcode",
                "1",
                "--kernel-name",
                "kns=sinbasis",
            )
            tests = python, "-m", "pytest", "-q", "tests/sonic/test_cuda.py", "-k", "branches or large"
            if shutil.which(sanitizer[0]):
                self.run_step(tool, 40, *sanitizer, *tests, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def main() -> int:
    arguments = parse_arguments()
    report = Report(arguments)
    if arguments.ptxas:
        arguments.ptxas = Path(shutil.which(arguments.ptxas) or "").resolve()
        os.environ.update(dict.fromkeys(PTXAS_VARIABLES, str(arguments.ptxas)))
    os.chdir(ROOT)
    search_path = filter(None, (str(ROOT), str(ROOT / "python"), os.environ.get("PYTHONPATH")))
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.environ.update(
            PYTHONPATH=os.pathsep.join(search_path),
            PYTHONUNBUFFERED="1",
            SINBASIS_CACHE=f"{scratch_directory}/cache",
            TORCHINDUCTOR_CACHE_DIR=f"{scratch_directory}/inductor",  # A timeout can leave a partial file.
            TORCHINDUCTOR_COMPILE_THREADS="1",  # The workers already occupy every core.
        )
        report.run(Path(scratch_directory))
    return report.runner.has_failure


if __name__ == "__main__":
    sys.exit(main())
