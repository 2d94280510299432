"""The arguments and the result of `Task.evaluate`, shared by all tasks."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .. import InputError, log_info
from ..config import Config
from ..data.records import Records, describe_changes

MIN_RELABELED_COUNT = 3  # Fewer changed labels of a class are taken to be corrections.


class EvaluationOptions(NamedTuple):
    """The options of `sinbasis.evaluate`. A task ignores those that do not apply to it."""

    robustness_sample_count: int
    use_attacks: bool
    use_autoattack: bool
    targets_are_phases: bool


class Evaluation(NamedTuple):
    """The content of report.json, and a function that writes the plots and tables into a directory."""

    report: dict[str, Any]
    write_artifacts: Callable[[Path], None]


@dataclass(frozen=True)
class HeldOutFilter:
    """Selects the samples that a run may be evaluated on.

    Attributes:
        config: the run's options, with `data` set to the data to evaluate and `out` to the run directory.
        run_config: the content of the run's config.json.
        records: the run's samples.
        is_external_data: if false, select the run's own test samples. If true, select every sample that is
            not in the training or validation split, and whose group is not.
    """

    config: Config
    run_config: dict[str, Any]
    records: Records
    is_external_data: bool

    @functools.cached_property
    def test_records(self) -> Records:
        """The run's test samples."""
        return {name: record for name, record in self.records.items() if record.split == "test"}

    @functools.cached_property
    def seen_records(self) -> Records:
        """The run's training and validation samples."""
        return {name: record for name, record in self.records.items() if record.split != "test"}

    def select_indices(self, candidates: Records) -> list[int]:
        """Return the indices of the held-out samples among `candidates`."""
        if self.is_external_data:
            return self._select_unseen_indices(candidates)
        if change := describe_changes(self.test_records, candidates):
            raise self.make_change_error(change)
        if not self.test_records:
            raise self.make_empty_error()
        return [index for index, name in enumerate(candidates) if name in self.test_records]

    def make_empty_error(self) -> InputError:
        """Return the error for data that has no held-out sample."""
        return InputError(f"{self.config.out} was trained on every sample; pass other samples with --data")

    def make_change_error(self, change: str) -> InputError:
        """Return the error for a run whose own data is not what it was trained with."""
        return InputError(
            f"the test data differs from when {self.config.out} was trained: {change}. "
            f"To evaluate the current data, add --data {self.config.data}"
        )

    def _select_unseen_indices(self, candidates: Records) -> list[int]:
        seen = self.seen_records
        seen_digests = {record.digest for record in seen.values()}
        seen_groups = {record.group for record in seen.values()}
        # A training file that was edited in place has a new digest, and is still not held out.
        current_digests = {record.digest for record in candidates.values()}
        is_same_path = Path(self.config.data).resolve() == Path(self.run_config["data"]).resolve()
        edited_names = {name for name in seen if is_same_path and seen[name].digest not in current_digests}
        new_records = {
            index: record
            for index, (name, record) in enumerate(candidates.items())
            if record.digest not in seen_digests and name not in edited_names
        }
        indices = [
            index
            for index, record in new_records.items()
            if not record.group or record.group not in seen_groups
        ]
        if group_overlap := len(new_records) - len(indices):
            message = (
                f"{group_overlap:,} samples are of a {self.config.group or 'patient'} that training used. "
                "If the same IDs mean different groups here, pass --group none"
            )
            if not indices:
                raise InputError(f"no sample is held out: {message}")
            log_info(f"Skipped: {message}")
        if not indices:
            raise self.make_empty_error()
        return indices

    def check_label_names(self, candidates: Records) -> None:
        """Raise `InputError` if `candidates` give most of a class's recorded samples another label."""
        recorded_labels = {record.digest: record.target for record in self.records.values()}
        label_pairs = Counter(
            (label, record.target)
            for record in candidates.values()
            if (label := recorded_labels.get(record.digest)) is not None
        )
        for (before, after), count in label_pairs.items():
            if before != after and count >= MIN_RELABELED_COUNT and count > label_pairs[before, before]:
                raise InputError(
                    f"{count} samples that had the label {before!r} when {self.config.out} was trained "
                    f"now have the label {after!r}; restore the labels, or train again"
                )
