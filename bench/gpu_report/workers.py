"""Measures many cases: `python -m bench.gpu_report.workers MEASUREMENT PATTERN OUTPUT_FILE`."""

import collections
import multiprocessing
import os
import re
import statistics
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .cases import Case, list_cases
from .measurements import run_measurement
from .records import Record, append_record

MAX_WORKER_COUNT = 16  # Each has a CUDA context, and the tensors of one case.


def _format_result(result: Record) -> str:
    times = [f"{result[key]:.3g}" for key in ("wall_ms", "graph_ms") if key in result]
    return " ".join(filter(None, ("/".join(times), result.get("failure")))) or "-"


def run_cases(measurement: str, cases: list[Case], output_path: Path) -> bool:
    """Return whether no contender failed. Compilation runs on all cores, and timing in a single process."""
    is_timed = not measurement.startswith("compile-")
    gains: list[float] = []
    pending, lock, failed_cases = collections.deque(cases), threading.Lock(), []

    def save_results(case: Case, results: Record) -> None:
        has_failure = any("failure" in result for result in results.values())
        with lock:
            if has_failure:
                failed_cases.append(case)
            if results.get("tuned", {}).get("stages"):  # A timeout would lose a summary at the end.
                gains.append(results["tuned"]["gain"])
                mean_gain = statistics.geometric_mean(gains)
                print(f"gain over the defaults: {gains[-1]:.2f}×; geometric mean so far: {mean_gain:.2f}×")
            if is_timed:
                append_record(
                    output_path, {"measurement": measurement, "case": str(case), "results": results}
                )
            if has_failure or measurement in ("backends", "compiled"):
                print(f"{case}: {', '.join(f'{name} {_format_result(r)}' for name, r in results.items())}")

    def run_worker() -> None:
        pool = None
        while True:
            with lock:
                if not pending:
                    break
                case = pending.popleft()
            pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            try:
                save_results(case, pool.submit(run_measurement, measurement, case).result())
            except (
                Exception
            ) as error:  # A CUDA error invalidates its process, so the next case gets a new one.
                save_results(case, {"process": {"failure": f"{type(error).__name__}: {error}"[:500]}})
                pool.shutdown()
                pool = None
        if pool:
            pool.shutdown()

    worker_count = 1 if is_timed else min(MAX_WORKER_COUNT, len(os.sched_getaffinity(0)))
    threads = [threading.Thread(target=run_worker) for _ in range(worker_count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return not failed_cases


if __name__ == "__main__":
    measurement, pattern, output_file = sys.argv[1:]
    selected_cases = [case for case in list_cases() if re.search(pattern, str(case))]
    sys.exit(not run_cases(measurement, selected_cases, Path(output_file)))
