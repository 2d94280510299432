"""Says how a dataset was understood, so that a user can spot a misreading before training."""

from collections import Counter
from collections.abc import Iterable, Sequence

from . import transforms
from .dataset import DataSchema
from .inspection import InspectedSample
from .manifest import Listing
from .records import Records
from .sample import SampleMetadata

MAX_LISTED_CLASS_COUNT = 12
_KIND_NAMES = {
    "audio": "audio clips",
    "spectrum": "spectra",
    "array": "arrays",
    "volume": "volumes",
    "picture": "images",
    "frames": "videos",
}


def _format_range(values: Iterable[float], separator: str = " to ") -> str:
    distinct_values = set(values)
    return separator.join(dict.fromkeys(f"{bound(distinct_values):.6g}" for bound in (min, max)))


def _describe_files(metadata_list: Sequence[SampleMetadata], transform: transforms.Transform) -> str:
    kinds = Counter("volume" if len(item.shape) == 4 else item.kind for item in metadata_list)
    shapes = zip(*(metadata.shape for metadata in metadata_list), strict=True)
    channels, *size = (_format_range(lengths, "–") for lengths in shapes)
    width = size[-1]
    rates = [metadata.sample_rate for metadata in metadata_list if metadata.sample_rate]
    parts = [" and ".join(f"{count:,} {_KIND_NAMES[kind]}" for kind, count in kinds.items())]
    if "audio" in kinds:
        durations = (round(metadata.shape[2] / metadata.sample_rate, 3) for metadata in metadata_list)
        parts += [f"{channels} channel(s)", f"{_format_range(durations)} s at {_format_range(rates)} Hz"]
    elif "frames" in kinds:
        parts.append(f"{width} frames" + (f" at {_format_range(rates)} per second" if rates else ""))
    else:
        parts.append(
            f"{width} points" if "spectrum" in kinds else f"{channels} channel(s) of {'×'.join(size)}"
        )
    for dimension, name in enumerate(("row axis", "axis" if "spectrum" in kinds else "column axis")):
        if axes := [axis for metadata in metadata_list if (axis := metadata.axes[dimension])]:
            starts, stops = (
                _format_range(bounds, "–") for bounds in zip(*(a[:2] for a in axes), strict=True)
            )
            parts.append(f"{name} from {starts} to {stops}")
    parts.append(f"values {_format_range(bound for item in metadata_list for bound in item.value_range)}")
    return f"{', '.join(parts)}; converted to {transform.describe()}"


def _describe_groups(listing: Listing, records: Records) -> str:
    if listing.ignored_group_name:
        name = listing.ignored_group_name
        return f"none. The split column divides a {name}, so the test score is not that of a new {name}"
    if not listing.group_name:
        return "none"
    pairs = {(record.split, record.group) for record in records.values()}
    counts = Counter(split for split, _ in pairs)
    by_split = ", ".join(f"{counts[split]:,} {split}" for split in ("train", "val", "test") if counts[split])
    return f"by {listing.group_name}, {by_split}; --group none turns this off"


def describe_dataset(
    samples: Sequence[InspectedSample],
    schema: DataSchema,
    listing: Listing,
    records: Records,
    window_count: int,
) -> list[str]:
    """Return a line each for the inputs, the targets and the groups."""
    inputs = _describe_files([sample.input.metadata for sample in samples], schema.input_transform)
    if window_count > len(samples):
        inputs += f", in {window_count:,} windows"
    if schema.target_transform:
        target_metadata = [sample.target.metadata for sample in samples if sample.target]
        targets = _describe_files(target_metadata, schema.target_transform)
    elif schema.classes:
        counts = Counter(record.target for record in records.values())
        listed = [f"{name} ({counts[name]:,})" for name in schema.classes[:MAX_LISTED_CLASS_COUNT]]
        targets = ", ".join(listed + ["..."] * (len(schema.classes) > len(listed)))
    else:
        columns = zip(*(record.target for record in records.values()), strict=True)
        targets = ", ".join(
            f"{name} ({_format_range(values)})"
            for name, values in zip(schema.target_names, columns, strict=True)
        )
    return [f"Inputs: {inputs}", f"Targets: {targets}", f"Groups: {_describe_groups(listing, records)}"]
