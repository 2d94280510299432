"""Checks that a dataset has a run's labels and modalities."""

from collections.abc import Mapping, Sequence
from typing import Any

from ... import InputError
from ...data.manifest import normalize_name
from .discovery import CaseListing


def _describe_changes(kind: str, run_names: Mapping[int, str], names: Mapping[int, str]) -> list[str]:
    """Describe each id whose name in the dataset differs from that in the run."""
    changes = []
    for key in sorted(run_names.keys() | names.keys()):
        old, new = (repr(mapping[key]) if key in mapping else "absent" for mapping in (run_names, names))
        if normalize_name(old) != normalize_name(new):
            changes.append(f"{kind} {key} is {old} in the run and {new} in the dataset")
    return changes


def check_labels_and_modalities(
    run_config: Mapping[str, Any], labels: Mapping[int, str], modalities: Sequence[str], dataset_name: str
) -> None:
    """Raise InputError, with each difference, unless a dataset has the labels and modalities of a run."""
    run_labels = {int(label_id): name for label_id, name in run_config["labels"].items()}
    # The id 0 is the background under any name.
    changes = _describe_changes("label", run_labels, {**labels, 0: run_labels[0]})
    changes += _describe_changes(
        "modality", dict(enumerate(run_config["modalities"])), dict(enumerate(modalities))
    )
    if changes:
        raise InputError(
            f"the dataset.json of {dataset_name} does not match the run: {'; '.join(changes)}. "
            "Use the run's names and ids, or train a new run"
        )


def _match_names(run_names: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Return the index in `names` of each of `run_names`, or None unless they correspond one to one."""
    run_names, names = (list(map(normalize_name, sequence)) for sequence in (run_names, names))
    if sorted(run_names) != sorted(set(names)) or len(names) != len(run_names):
        return None
    return [names.index(name) for name in run_names]


def align_listing(listing: CaseListing, run_config: Mapping[str, Any], dataset_name: str) -> CaseListing:
    """Order the labels and modalities of `listing` as a run's, by name. Raise InputError if they differ."""
    run_labels = {int(label_id): name for label_id, name in run_config["labels"].items()}
    labels, foreground = listing.labels, list(listing.labels.items())[1:]
    if order := _match_names(list(run_labels.values())[1:], [name for _, name in foreground]):
        listing = listing._replace(labels={0: labels[0]} | dict(foreground[index] for index in order))
        labels = run_labels
    if order := _match_names(run_config["modalities"], listing.modalities):
        listing = listing._replace(modalities=[listing.modalities[i] for i in order], channel_order=order)
    check_labels_and_modalities(run_config, labels, listing.modalities, dataset_name)
    return listing
