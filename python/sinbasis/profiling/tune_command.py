"""`sinbasis tune`, for the profiler's workloads and for runs."""

import functools
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch

import sinbasis_kernels as sk
from sinbasis_kernels.runtime.backends import get_triton_version
from sinbasis_kernels.tuning import TuningReport

from .. import InputError
from ..utils.device import choose_device
from . import validation
from .catalogue import KINDS
from .workloads import Workload, parse_workloads

DEVICE = "cuda"


def tune_workload(workload: Workload, device: str, dtype: str, channels_last: bool) -> TuningReport:
    """Tune the forward and backward passes that `sinbasis profile` times."""
    model, x = workload.build(device, getattr(torch, dtype), channels_last)
    with validation.make_autocast(x):
        return sk.autotune(model, x)


def _parse_target(text: str, options: Namespace) -> dict[str, Callable[[], TuningReport]]:
    """Return the function that tunes each workload, or the run, that `text` names."""
    is_run = Path(text, "config.json").expanduser().is_file()
    if text.partition(":")[0] in KINDS:
        if is_run:
            raise InputError(f"{text} is both a workload and a run directory; write ./{text} for the run")
        if options.batch_size:
            raise InputError(f"--batch-size applies to runs; a workload's shape sets the batch of {text}")
        arguments = DEVICE, options.dtype or "bfloat16", options.channels_last
        return {
            str(workload): functools.partial(tune_workload, workload, *arguments)
            for workload in parse_workloads([text], "cuda")
        }
    if not is_run:
        raise InputError(
            f"{text} is neither a run directory, which has a config.json, nor a workload: {', '.join(KINDS)}"
        )
    if options.channels_last:
        raise InputError(f"--channels-last applies to workloads; the model of {text} sets its own layout")
    from ..commands.tune import tune_run  # It needs the train extra.

    return {text: functools.partial(tune_run, text, DEVICE, options.dtype, options.batch_size)}


def run_tune(options: Namespace) -> int:
    """Tune each target and print its report. Return the exit status: 1 if a target ran out of memory."""
    tuners = {name: tune for text in options.targets for name, tune in _parse_target(text, options).items()}
    if choose_device(None) != DEVICE:
        raise InputError("tune needs a GPU, and torch finds none")
    if not get_triton_version():
        raise InputError("tune needs Triton, which is not installed; see sinbasis doctor")
    status = 0
    for name, tune in tuners.items():
        print(name, flush=True)
        try:
            print(tune(), flush=True)
        except torch.OutOfMemoryError as error:  # The other targets may still fit.
            print(f"tuning stopped: {str(error).splitlines()[0]}", flush=True)
            status = 1
    return status
