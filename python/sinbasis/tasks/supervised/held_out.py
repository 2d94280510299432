"""Loads the samples on which a classifier or a regressor may be evaluated."""

import dataclasses
import os

from ... import log_info
from ...config import SIMULATED_DATASETS, Config
from ...data import discovery, load_dataset
from ...data.dataset import DataSchema, compute_fingerprint, make_read_options
from ...data.inspection import inspect_entries, resolve_entry_labels
from ...data.loading import find_distinct_indices
from ...data.manifest import Entry, MissingGroupError
from ...data.preprocessing import preprocess_target, store_samples
from ...data.store import Samples
from ..evaluation import HeldOutFilter


def load_test_samples(held_out: HeldOutFilter, schema: DataSchema) -> Samples:
    """Load the held-out samples with the run's preprocessing."""
    if held_out.config.data in SIMULATED_DATASETS:
        dataset = load_dataset(held_out.config)
        return dataset.samples.subset(held_out.select_indices(dataset.records))
    entries = _list_entries(held_out.config, schema)
    if held_out.is_external_data:
        return _load_external_samples(entries, _recover_groups(held_out, schema), schema)
    if held_out.run_config["format"] == 2:
        _check_fingerprint(entries, held_out, schema)
    samples = inspect_entries([entry for entry in entries if entry.name in held_out.test_records])
    held_out.select_indices({sample.entry.name: sample.make_record() for sample in samples})
    return store_samples(samples, dataclasses.replace(schema, input_range=None)).samples


def _list_entries(config: Config, schema: DataSchema) -> list[Entry]:
    config = dataclasses.replace(config, targets=schema.target_names or config.targets)
    options = make_read_options(config, schema)
    try:
        listing = discovery.list_data(config, options)
    except MissingGroupError:
        log_info(f"{config.data} has no column {config.group}, so it may include groups that training used")
        listing = discovery.list_data(dataclasses.replace(config, group="none"), options)
    return resolve_entry_labels(listing.entries, schema.classes)


def _load_external_samples(entries: list[Entry], held_out: HeldOutFilter, schema: DataSchema) -> Samples:
    samples = inspect_entries([entry for entry in entries if entry.split == "test"] or entries)
    candidates = {sample.entry.name: sample.make_record() for sample in samples}
    if schema.classes:
        held_out.check_label_names(candidates)
    samples = [samples[index] for index in held_out.select_indices(candidates)]
    if held_out.config.extrapolate:
        schema = dataclasses.replace(schema, input_range=None)
    stored = store_samples(samples, schema)
    # Preprocessing can reveal more copies of training samples, also on a finer grid, and of each other.
    seen_digests = {record.preprocessed for record in held_out.seen_records.values()}
    # One field at two sizes is two samples.
    sizes = [sample.input.metadata.shape[1:] if schema.is_field else None for sample in samples]
    indices = [
        index
        for index in find_distinct_indices(samples, list(zip(stored.digests, sizes, strict=True)))
        if seen_digests.isdisjoint({stored.digests[index], stored.subsampled_digests[index]} - {None})
    ]
    if not indices:
        raise held_out.make_empty_error()
    log_info(f"Evaluating the {len(indices):,} of {len(candidates):,} samples that training did not use")
    return stored.samples.select_samples(indices)


def _recover_groups(held_out: HeldOutFilter, schema: DataSchema) -> HeldOutFilter:
    """Format 2 does not store the samples' groups, so read them from the training data if it still exists."""
    run_config = held_out.run_config
    if run_config["format"] > 2 or run_config["group"] == "none" or not os.path.exists(run_config["data"]):
        return held_out
    config = dataclasses.replace(held_out.config, data=run_config["data"], group=run_config["group"])
    groups = {entry.name: entry.group for entry in _list_entries(config, schema)}
    records = {name: record._replace(group=groups.get(name)) for name, record in held_out.records.items()}
    return dataclasses.replace(held_out, records=records)


def _check_fingerprint(entries: list[Entry], held_out: HeldOutFilter, schema: DataSchema) -> None:
    """Format 2 does not store the samples' targets, but its fingerprint covers them if none was removed."""
    entries = [entry for entry in entries if entry.name in held_out.records]
    if len(entries) < len(held_out.records):
        return
    class_indices = {label: index for index, label in enumerate(schema.classes)}
    training_size = schema.input_transform.shape[1:]
    targets = (preprocess_target(entry, schema, class_indices, training_size) for entry in entries)
    records = {entry.name: held_out.records[entry.name] for entry in entries}
    if compute_fingerprint(records, schema, targets) != held_out.run_config["fingerprint"]:
        raise held_out.make_change_error("a label or a target, or the order of the samples, changed")
