"""Datasets for training: simulated, or loaded from a user's files."""

from ..config import Config
from . import synthetic
from .dataset import DataSchema, Dataset, make_read_options
from .discovery import list_data
from .loading import prepare_dataset


def load_dataset(
    config: Config, recorded_schema: DataSchema | None = None, aligns_targets: bool = True
) -> Dataset:
    """Simulate or read the dataset that `config.data` names, then preprocess and split it.

    `prepare_dataset` describes `recorded_schema`. A resumed run passes its schema's `aligns_targets`.
    """
    if config.data in synthetic.SOURCES:
        return synthetic.simulate_dataset(config)
    options = make_read_options(config, recorded_schema)._replace(aligns_targets=aligns_targets)
    return prepare_dataset(list_data(config, options), config, recorded_schema)
