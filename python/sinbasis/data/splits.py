"""Seeded train, validation and test splits, stratified by class, that never divide a group."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from .. import InputError
from ..config import Config
from .manifest import Entry

DEFAULT_FRACTIONS = {"test": 0.2, "val": 0.1}


def _get_label(entry: Entry) -> str | None:
    return entry.target if isinstance(entry.target, str) else None


def select_holdout_indices(
    labels: Sequence[Hashable],
    groups: Sequence[Hashable],
    fraction: float,
    seed: str,
    covers_classes: bool = False,
) -> list[int]:
    """Return the indices of about `fraction` of each class's samples, in whole groups.

    Groups are visited in random order. One is held out if that reduces the squared deviation from the
    per-class target counts, and leaves at least one sample of each class. With `covers_classes`,
    a group that overshoots the target counts is also held out if it adds a class.
    """
    indices_by_group = defaultdict(list)
    for index, group in enumerate(groups):
        indices_by_group[group].append(index)
    remaining_counts = Counter(labels)
    deficits = {label: max(1, round(fraction * count)) for label, count in remaining_counts.items()}
    shuffled_groups = random.Random(seed).sample(list(indices_by_group.values()), len(indices_by_group))
    held_out_indices, held_out_labels = list[int](), set[Hashable]()
    # If every group overshoots the target counts, the fallback pass takes the first eligible one.
    for is_fallback in (False, True):
        for group_indices in shuffled_groups:
            label_counts = Counter(labels[index] for index in group_indices)
            if (
                is_fallback
                and held_out_indices
                and not (covers_classes and label_counts.keys() - held_out_labels)
            ):
                continue
            gain = sum(
                deficits[label] ** 2 - (deficits[label] - count) ** 2 for label, count in label_counts.items()
            )
            is_eligible = all(count < remaining_counts[label] for label, count in label_counts.items())
            if (gain > 0 or is_fallback) and is_eligible:
                held_out_indices += group_indices
                held_out_labels |= label_counts.keys()
                remaining_counts.subtract(label_counts)
                deficits |= {label: deficits[label] - count for label, count in label_counts.items()}
    return held_out_indices


def _check_labels_and_groups(entries: Sequence[Entry], split_names: Sequence[str], dataset_name: str) -> None:
    splits_by_group: dict[str, str] = {}
    training_labels = {
        _get_label(entry) for entry, split in zip(entries, split_names, strict=True) if split == "train"
    }
    for entry, split in zip(entries, split_names, strict=True):
        if entry.group is not None:
            first_split = splits_by_group.setdefault(entry.group, split)
            if first_split != split:
                raise InputError(
                    f"{entry.location}: the group {entry.group!r} is in both {first_split} and {split}; "
                    "correct the split column, remove it for a random split, or pass --group none"
                )
    if not training_labels:
        raise InputError(f"{dataset_name} has no training rows")
    if None not in training_labels and len(training_labels) < 2:
        raise InputError(
            f"{dataset_name} needs training rows of at least 2 labels; it has {len(training_labels)}"
        )
    for entry in entries:
        if _get_label(entry) not in training_labels:
            raise InputError(f"{entry.location}: no training row has the label {entry.target!r}")


def fill_splits(
    split_names: list[str],
    labels: Sequence[Hashable],
    groups: Sequence[Hashable],
    config: Config,
    tests_every_class: bool = True,
) -> list[str]:
    """Reassign training samples to test and val, in place, if `split_names` lacks that split."""
    for split, requested_fraction in (("test", config.test_fraction), ("val", config.val_fraction)):
        fraction = DEFAULT_FRACTIONS[split] if requested_fraction is None else requested_fraction
        if split in split_names or not fraction:
            continue
        training_indices = [index for index, name in enumerate(split_names) if name == "train"]
        held_out_indices = select_holdout_indices(
            [labels[index] for index in training_indices],
            [groups[index] for index in training_indices],
            fraction,
            seed=f"{split} {config.seed}",
            covers_classes=tests_every_class and split == "test",
        )
        if split == "test" and not held_out_indices:
            hint = "; pass --group none to divide a group" if isinstance(groups[0], str) else ""
            raise InputError(f"{config.data} has too few samples or groups to hold out a test set{hint}")
        for index in held_out_indices:
            split_names[training_indices[index]] = split
    return split_names


def assign_splits(entries: Sequence[Entry], config: Config, tests_every_class: bool = True) -> list[str]:
    """Validate the labels and groups of `entries`, and return each entry's split: train, val or test.

    Without `tests_every_class`, as in run format 2, a class whose groups are large may get no test sample.
    """
    split_names = [entry.split or "train" for entry in entries]
    labels = [_get_label(entry) for entry in entries]
    _check_labels_and_groups(entries, split_names, config.data)
    for label, count in Counter(labels).items():
        if count == 1 and label is not None and "test" not in split_names and config.test_fraction != 0:
            location = entries[labels.index(label)].location
            raise InputError(f"{location}: the label {label!r} needs a second, distinct sample for testing")
    groups = [entry.group or index for index, entry in enumerate(entries)]
    return fill_splits(split_names, labels, groups, config, tests_every_class)
