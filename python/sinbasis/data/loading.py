"""From listed entries to a dataset: validation, deduplication, the split, and the fitted preprocessing."""

import dataclasses
from collections.abc import Hashable, Sequence

from .. import InputError, log_info
from ..config import Config
from . import splits, transforms
from .dataset import DataSchema, Dataset
from .description import describe_dataset
from .inspection import ErrorCollector, InspectedSample, inspect_entries, resolve_entry_labels
from .manifest import Listing
from .preprocessing import store_samples
from .value_range import check_training_magnitudes

_DEDUPLICATION_PRIORITY = {"test": 0, "val": 1, "train": 2}  # The copy with the lowest value is kept.


def find_distinct_indices(
    samples: Sequence[InspectedSample], keys: Sequence[Hashable], qualifier: str = ""
) -> list[int]:
    """Return the index of one sample for each key, preferring test, then val. Duplicates leak between splits.

    `qualifier` says in messages in what sense the samples with one key are equal.
    """
    indices_by_key: dict[Hashable, int] = {}
    priorities = [_DEDUPLICATION_PRIORITY[sample.entry.split or "train"] for sample in samples]
    with ErrorCollector() as errors:
        for index in sorted(range(len(samples)), key=priorities.__getitem__):
            sample, original = samples[index], samples[indices_by_key.setdefault(keys[index], index)]
            if original is sample:
                continue
            description = f"{sample.entry.display_name} duplicates {original.entry.display_name}{qualifier}"
            if original.make_record().target != sample.make_record().target:
                with errors.collect(sample.entry.manifest_location):
                    raise InputError(f"{description}, with a different label or target; remove one")
    if duplicate_count := len(samples) - len(indices_by_key):
        log_info(f"Skipped {duplicate_count} duplicates; for example, {description}")
    return sorted(indices_by_key.values())


def _fit_schema(training_samples: Sequence[InspectedSample], listing: Listing, config: Config) -> DataSchema:
    input_metadata = [sample.input.metadata for sample in training_samples]
    target_metadata = [sample.target.metadata for sample in training_samples if sample.target]
    input_transform, target_transform = transforms.fit_transform(input_metadata, config), None
    if target_metadata:
        target_transform = transforms.fit_transform(target_metadata, Config())
        default_input_transform = transforms.fit_transform(input_metadata, Config())
        if target_transform.shape[1:] == default_input_transform.shape[1:]:
            # The targets are aligned with the inputs, so they get the same size and range.
            has_same_axes = target_metadata[0].axes == input_metadata[0].axes
            target_config = Config(size=config.size, axis_range=config.axis_range if has_same_axes else None)
            target_transform = transforms.fit_transform(target_metadata, target_config)
        is_stack = isinstance(input_transform, transforms.VideoTransform) and not input_transform.frame_rate
        if is_stack and target_transform.shape[1] > 1 and not config.frames:
            raise InputError(
                f"{training_samples[0].entry.display_name} is a stack of pages, and its target is an image; "
                "pass --channel-axis first if the pages are channels, or --frames if they are a video"
            )
    labels = {sample.entry.target for sample in training_samples if isinstance(sample.entry.target, str)}
    return DataSchema(input_transform, sorted(labels), listing.target_names, target_transform)


def prepare_dataset(listing: Listing, config: Config, recorded_schema: DataSchema | None = None) -> Dataset:
    """Read, deduplicate, split and preprocess `listing`. Transforms are fitted to the training split only.

    Args:
        listing: the entries.
        config: the options.
        recorded_schema: the schema of a run of format 2, to reproduce that run's samples and split.
    """
    samples = inspect_entries(
        resolve_entry_labels(listing.entries, recorded_schema.classes if recorded_schema else ())
    )
    keys = [(sample.input.digest, sample.input.axes_digest) for sample in samples]
    distinct_indices = find_distinct_indices(samples, keys)
    # Preprocessing depends on the split, and can reveal duplicates, whose removal changes the split.
    while True:
        samples = [samples[index] for index in distinct_indices]
        split_names = splits.assign_splits(
            [sample.entry for sample in samples], config, tests_every_class=not recorded_schema
        )
        training_samples = [
            sample for sample, split in zip(samples, split_names, strict=True) if split == "train"
        ]
        schema = recorded_schema or _fit_schema(training_samples, listing, config)
        stored = store_samples(samples, dataclasses.replace(schema, input_range=None))
        if recorded_schema:
            break
        distinct_indices = find_distinct_indices(samples, stored.digests, " after preprocessing")
        if len(distinct_indices) == len(samples):
            break
    has_units = (
        not isinstance(schema.input_transform, transforms.MelTransform) and config.normalise != "sample"
    )
    if has_units and not (config.extrapolate or recorded_schema):
        labels = [str(sample.entry.target) if schema.classes else None for sample in samples]
        check_training_magnitudes(
            stored.magnitudes, labels, [sample.entry.display_name for sample in samples]
        )
    records = {
        sample.entry.name: sample.make_record(split, digest)
        for sample, split, digest in zip(samples, split_names, stored.digests, strict=True)
    }
    description = describe_dataset(samples, schema, listing, records, window_count=len(stored.samples))
    return Dataset(schema, stored.samples, records, description, listing.group_name)
