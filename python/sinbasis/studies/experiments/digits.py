"""Classification of labeled audio clips, tested on one held-out speaker, whom the seed selects."""

import dataclasses
import functools
from pathlib import Path

from ... import InputError
from ...config import Config
from ...data.dataset import Dataset
from ...data.discovery import list_data
from ...data.loading import prepare_dataset
from ...data.manifest import Listing
from ...data.sample import ReadOptions
from ...tasks.supervised.task import SupervisedTask
from ..fitting import Scores, fit_supervised_task


def _read_manifest(manifest_path: str) -> Listing:
    return list_data(Config(data=manifest_path, label="label", group="speaker"), ReadOptions())


def list_data_files(manifest_path: Path) -> list[Path]:
    """List the manifest and its clips."""
    if not manifest_path.is_file():
        raise InputError(f"{manifest_path} must be a CSV manifest with the columns path, label and speaker")
    return [
        manifest_path,
        *(Path(entry.display_name) for entry in _read_manifest(str(manifest_path)).entries),
    ]


@functools.lru_cache(1)
def _load_with_held_out_speaker(manifest_path: str, seed: int, digest: str) -> Dataset:
    """Load the clips, with one speaker's as the test split. `digest` is only a part of the cache key."""
    listing = _read_manifest(manifest_path)
    speakers = sorted({str(entry.group) for entry in listing.entries})
    if len(speakers) < 2:
        raise InputError(f"{manifest_path} has one speaker; holding one out requires at least 2")
    test_speaker = speakers[seed % len(speakers)]
    entries = [
        dataclasses.replace(entry, split="test" if entry.group == test_speaker else None, group=None)
        for entry in listing.entries
    ]
    return prepare_dataset(
        listing._replace(entries=entries, group_name=None), Config(data=manifest_path, seed=seed)
    )


def run_trial(config: Config, digest: str, start: str | None = None) -> Scores:
    """Train a classifier, and measure its accuracy on the held-out speaker.

    Args:
        digest: The digest of the data files.
        start: The scheme of `reinitialize_weights`, if any.
    """
    task = SupervisedTask(config, _load_with_held_out_speaker(config.data, config.seed, digest))
    model, scores = fit_supervised_task(task, initialization=start)
    return scores | {"new speaker": task.compute_metrics("test", model)["accuracy"]}
