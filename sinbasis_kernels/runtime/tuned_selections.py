"""The implementations that `sk.autotune` selected, in this process or in an earlier one.

A selection applies to exactly the shapes that were tuned. Another size of the same shape bucket can have
larger default tiles, whose scaled versions may not fit in shared memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.torch_internals import tree_map_only
from . import disk_cache
from .kernel_config import DEFAULT_CONFIG, KernelConfig
from .validation import warn_once


class BackendSelection(NamedTuple):
    backend: str
    reason: str
    config: KernelConfig = DEFAULT_CONFIG


class Candidate(NamedTuple):
    """An implementation of a stage. Only Triton has configurations other than the default."""

    backend: str
    config: KernelConfig = DEFAULT_CONFIG


class CallSignature(NamedTuple):
    """Identifies the stage calls that share a tuned selection."""

    name: str
    arguments: str
    device: torch.device


# By signature, the selection that this process has validated, or None if it failed validation
_validated_selections: dict[CallSignature, BackendSelection | None] = {}


def get_call_signature(name: str, device: torch.device, arguments: tuple[Any, ...]) -> CallSignature:
    description = tree_map_only(Tensor, lambda x: (x.dtype, *x.shape, x.is_contiguous()), arguments)
    return CallSignature(name, repr(description), device)


def _make_selection(candidate: Candidate, seconds: float, default_seconds: float) -> BackendSelection:
    reason = (
        f"tuned ({candidate.config.describe() or 'default configuration'}): "
        f"{seconds * 1e6:.1f} µs on the device, and {default_seconds * 1e6:.1f} µs untuned"
    )
    return BackendSelection(candidate.backend, reason, candidate.config)


def save_selection(
    signature: CallSignature, candidate: Candidate, seconds: float, default_seconds: float
) -> str | None:
    """Select a validated `candidate`. Return an error message if only this process will use it."""
    _validated_selections[signature] = _make_selection(candidate, seconds, default_seconds)
    entry = {"candidate": repr(candidate), "seconds": seconds, "default_seconds": default_seconds}
    return disk_cache.write_entry(disk_cache.get_entry_path(signature.device, signature[:2]), entry)


def load_selection(
    signature: CallSignature,
    list_candidates: Callable[[], Sequence[Candidate]],
    validate: Callable[[Candidate], None],
) -> BackendSelection | None:
    """Return the tuned selection, or None if there is none that passes `validate`, which raises otherwise."""
    if signature in _validated_selections:
        return _validated_selections[signature]
    entry = disk_cache.read_entry(disk_cache.get_entry_path(signature.device, signature[:2]))
    if entry is None:
        return None
    try:
        candidate = {repr(each): each for each in list_candidates()}[entry["candidate"]]
        selection = _make_selection(candidate, entry["seconds"], entry["default_seconds"])
    except (KeyError, TypeError, OverflowError):  # a corrupt file
        return None
    if signature.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None  # Validation synchronizes.
    _validated_selections[signature] = None
    try:
        validate(candidate)
    except Exception as error:  # Compilers and drivers raise any type, and the defaults may still work.
        consequence = f"sinbasis ignores its tuned configuration for {signature.name}."
        warn_once(f"tuned {signature.name}", f"{type(error).__name__}: {error}", consequence)
        return None
    _validated_selections[signature] = selection
    return selection
