"""A pytest plugin that appends each failure to the file `$SINBASIS_FAILURE_LOG` when it occurs."""

import os
from pathlib import Path

import pytest

from .records import append_record


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        record = {
            "step": os.environ["SINBASIS_REPORT_STEP"],
            "test": report.nodeid,
            "traceback": report.longreprtext[-3000:],
        }
        append_record(Path(os.environ["SINBASIS_FAILURE_LOG"]), record)
