"""What a run records about each sample, to detect changed data and to keep training samples out of a test."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class SampleRecord(NamedTuple):
    """A field is None if the sample lacks it, or if the run's format does not store it.

    The names of the optional fields are keys of sample-details.json.
    """

    split: str  # train, val or test
    digest: str  # of the decoded input
    target: Any = None  # the class name, the list of numbers, or the digest of the target file or mask
    group: str | None = None
    axes: str | None = None  # the digest of the input's coordinates and frame rate
    preprocessed: str | None = None  # the digest of the model's input


type Records = Mapping[str, SampleRecord]  # by sample name


def serialize_records(records: Records) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the content of samples.json and of sample-details.json."""
    digests_by_split: dict[str, dict[str, str]] = {}
    details = {}
    for name, record in records.items():
        digests_by_split.setdefault(record.split, {})[name] = record.digest
        fields = {key: getattr(record, key) for key in SampleRecord._field_defaults}
        if fields := {key: value for key, value in fields.items() if value is not None}:
            details[name] = fields
    return digests_by_split, details


def parse_records(digests_by_split: dict[str, Any], details: dict[str, Any]) -> Records:
    """Invert `serialize_records`."""
    return {
        name: SampleRecord(split, digest, **details.get(name, {}))
        for split, digests in digests_by_split.items()
        for name, digest in digests.items()
    }


def _describe_change(name: str, recorded: SampleRecord, current: SampleRecord | None) -> str | None:
    if current is None:
        return f"{name} was removed"
    if recorded.digest != current.digest:
        return f"the values of {name} changed"
    if recorded.axes not in (None, current.axes):
        return f"the axes of {name} changed"
    for field_name in ("target", "group"):
        before, after = getattr(recorded, field_name), getattr(current, field_name)
        if before not in (None, after):
            return f"the {field_name} of {name} changed from {before!r} to {after!r}"
    return None


def describe_changes(recorded: Records, current: Records) -> str | None:
    """Name the first of the `recorded` samples that differs in `current`, or return None if none does."""
    changes = [
        change
        for name, record in recorded.items()
        if (change := _describe_change(name, record, current.get(name)))
    ]
    if not changes:
        return None
    return changes[0] + (f", and {len(changes) - 1:,} more samples changed" if changes[1:] else "")
