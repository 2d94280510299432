"""The first pass over listed entries: decodes each one for its metadata and digest."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import rich.console
import rich.progress

from .. import InputError
from .labels import resolve_labels
from .manifest import Entry, Reader
from .records import SampleRecord
from .sample import SampleMetadata, wrap_read_errors

MAX_CACHED_BYTES = 512 << 20  # Samples beyond this total are decoded a second time instead of being cached.
MAX_ERROR_COUNT = 10


def track_progress[Item](items: Iterable[Item], description: str) -> Iterable[Item]:
    """Iterate over `items`, with a progress bar if stderr is a terminal."""
    console = rich.console.Console(stderr=True)
    return rich.progress.track(
        items, description, console=console, transient=True, disable=not console.is_terminal
    )


class ErrorCollector(contextlib.AbstractContextManager):
    """Collects the errors of several files and raises them together on exit, so a user can fix them all."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextlib.contextmanager
    def collect(self, location: str = "") -> Iterator[None]:
        """Record an `InputError` from the block, prefixed with `location`. Raise at `MAX_ERROR_COUNT`."""
        try:
            yield
        except InputError as error:
            self.messages.append(f"{location}: {error}" if location else str(error))
            if len(self.messages) == MAX_ERROR_COUNT:
                raise InputError("\n".join([*self.messages, "There may be more errors."])) from None

    def __exit__(self, exception_type: object, *_: object) -> None:
        if self.messages and exception_type is None:
            raise InputError("\n".join(self.messages))


@dataclass(frozen=True)
class InspectedFile:
    """An input or target file that has been decoded once."""

    metadata: SampleMetadata
    digest: str
    axes_digest: str | None
    read: Reader  # returns the cached sample, or decodes the file again


@dataclass(frozen=True)
class InspectedSample:
    """An entry with its decoded input and, if the target is a file or an array, its decoded target."""

    entry: Entry
    input: InspectedFile
    target: InspectedFile | None

    def make_record(self, split_name: str = "test", preprocessed_digest: str | None = None) -> SampleRecord:
        """Return what a run records about this sample."""
        target = self.target.digest if self.target else np.asarray(self.entry.target).tolist()
        return SampleRecord(
            split_name,
            self.input.digest,
            target,
            self.entry.group,
            self.input.axes_digest,
            preprocessed_digest,
        )


def inspect_entries(entries: Sequence[Entry]) -> list[InspectedSample]:
    """Decode each entry for its metadata and digest. Report the unreadable ones in one `InputError`."""
    remaining_cache_bytes = MAX_CACHED_BYTES

    def inspect_file(reader: Reader) -> InspectedFile:
        nonlocal remaining_cache_bytes
        sample = reader()
        remaining_cache_bytes -= sample.values.nbytes + sum(
            axis.nbytes for axis in sample.axes if axis is not None
        )
        is_cached = remaining_cache_bytes >= 0
        digests = sample.compute_digest(), sample.compute_axes_digest()
        return InspectedFile(sample.metadata, *digests, (lambda: sample) if is_cached else reader)

    samples = []
    with ErrorCollector() as errors:
        for entry in track_progress(entries, "Checking"):
            with errors.collect(entry.manifest_location), wrap_read_errors(entry.display_name):
                input_file = inspect_file(entry.read)
                target_file = None
                if callable(entry.target):
                    target_file = inspect_file(partial(entry.target, input_metadata=input_file.metadata))
                samples.append(InspectedSample(entry, input_file, target_file))
    return samples


def resolve_entry_labels(entries: Sequence[Entry], known_classes: Collection[str]) -> list[Entry]:
    """Replace each label, if the targets are labels, by its class name. See `resolve_labels`."""
    labels = [entry.target for entry in entries if isinstance(entry.target, str)]
    classes = resolve_labels(labels, set(known_classes), lambda index: entries[index].location)
    return [replace(entry, target=name) for entry, name in zip(entries, classes, strict=False)] or list(
        entries
    )
