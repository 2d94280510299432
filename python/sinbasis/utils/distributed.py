"""Ranks and process groups under `torchrun`. Without it, the process is rank 0 of 1."""

import contextlib
import datetime
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from .. import InputError


def _read_torchrun_variable(name: str, default: int) -> int:
    return int(os.environ[name]) if dist.is_torchelastic_launched() else default


def _get_local_rank() -> int:
    return _read_torchrun_variable("LOCAL_RANK", default=0)


def get_rank() -> int:
    """Return the global rank of this process."""
    return _read_torchrun_variable("RANK", default=0)


def get_world_size() -> int:
    """Return the number of processes on all nodes."""
    return _read_torchrun_variable("WORLD_SIZE", default=1)


def get_local_world_size() -> int:
    """Return the number of processes on this node."""
    return _read_torchrun_variable("LOCAL_WORLD_SIZE", default=1)


@contextlib.contextmanager
def process_group_context(device: str) -> Iterator[None]:
    """Initialize the default process group, which Lightning then reuses, and destroy it on exit.

    The timeout is long because the other ranks wait while one rank loads the data.
    """
    if get_world_size() == 1 or dist.is_initialized():
        yield
        return
    if device == "cuda":
        torch.cuda.set_device(_get_local_rank())
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(hours=12))
    try:
        yield
    finally:
        gc.collect()  # An uncollected DDP wrapper keeps the group's threads alive until interpreter shutdown.
        dist.destroy_process_group()


def run_on_rank_zero[Result](function: Callable[[], Result], per_node: bool = False) -> Result:
    """Call `function` on rank 0 or, with `per_node`, on each node's local rank 0, and broadcast its result.

    If it raises `InputError` or `OSError`, every rank raises `InputError` with the same message.
    """
    if get_world_size() == 1:
        return function()
    source_rank = get_rank() - _get_local_rank() if per_node else 0
    result: Any = None
    error_message = None
    if get_rank() == source_rank:
        try:
            result = function()
        except (InputError, OSError) as error:
            error_message = str(error)
    error_messages: list[Any] = [None] * get_world_size()
    dist.all_gather_object(error_messages, error_message)
    if any(error_messages):
        raise InputError(next(filter(None, error_messages)))
    group = dist.new_subgroups(get_local_world_size())[0] if per_node else None
    broadcast_objects = [result]
    dist.broadcast_object_list(broadcast_objects, source_rank, group)
    return result if get_rank() == source_rank else broadcast_objects[0]
