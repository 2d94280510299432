"""Running the report's steps as subprocesses, each with a timeout and a log that is written unbuffered."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

Environment = Mapping[str, str | None]  # variables to set or, with None, to remove


class StepRunner:
    """Runs the steps whose names match `pattern`, until `time_limit` seconds have passed."""

    def __init__(self, log_path: Path, pattern: str, time_limit: float) -> None:
        self.log_path, self.pattern = log_path, pattern
        self.deadline = time.monotonic() + time_limit
        self.has_failure = False

    def log(self, line: str) -> None:
        print(line, flush=True)
        with self.log_path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def is_selected(self, name: str) -> bool:
        return bool(re.search(self.pattern, name))

    def run(self, name: str, timeout: float, command: list[str], environment: Environment) -> None:
        """Run a step. If it fails or times out, log that and return, so that the next step runs."""
        start = time.monotonic()
        timeout = min(timeout, self.deadline - start)
        status = self._run_command(command, timeout, environment) if timeout > 0 else None
        outcome = {0: "passed", None: "timed out"}.get(status, f"FAILED with status {status}")
        self.has_failure |= status != 0
        self.log(f"== {name}: {outcome}, in {time.monotonic() - start:.0f} s")

    def _run_command(self, command: list[str], timeout: float, environment: Environment) -> int | None:
        """Return the exit status, or None after a timeout. No child process outlives the call."""
        with self.log_path.open("ab") as log_file:
            process = subprocess.Popen(
                command,
                env={
                    name: value for name, value in {**os.environ, **environment}.items() if value is not None
                },
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            return process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
