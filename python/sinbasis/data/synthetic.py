"""Simulated datasets. Each is a fixed sequence of samples, cached on disk; a run's seed sets the split."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import InputError
from ..config import Config
from ..streaking import sampling
from ..streaking.experiment import Experiment
from ..utils import atomic_io
from . import shapes, splits, store, transforms
from .dataset import DataSchema, Dataset
from .experiment_file import load_experiment
from .inspection import track_progress
from .records import SampleRecord

CACHE_VERSION = 1  # part of the cache file names; increment it when the generated samples change
CHUNK_SIZE = 16  # the samples generated from one seed
MAX_DATASET_BYTES = 64 << 30
FRINGE_CLASSES = ["tilt", "defocus", "astigmatism", "coma"]
HALLIGALLI_CLASSES = ["all differ", "two match"]


def _generate_fringes(size: tuple[int, ...], generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return noisy interferograms of random orientation, strength and piston, and their aberration class."""
    labels = torch.arange(CHUNK_SIZE) % len(FRINGE_CLASSES)
    angle, strength, piston = torch.rand(3, CHUNK_SIZE, 1, 1, generator=generator)
    grid_y, grid_x = torch.linspace(-1, 1, size[0])[:, None], torch.linspace(-1, 1, size[1])
    cos, sin = (2 * math.pi * angle).cos(), (2 * math.pi * angle).sin()
    x, y = cos * grid_x + sin * grid_y, cos * grid_y - sin * grid_x
    radius_squared = x**2 + y**2
    wavefronts = torch.stack([2 * x, radius_squared, x**2 - y**2, (1.5 * radius_squared - 1) * x / 2])
    phase = (4 + 6 * strength) * wavefronts[labels, torch.arange(CHUNK_SIZE)] + 2 * math.pi * piston
    return phase.cos() + 0.7 * torch.randn(phase.shape, generator=generator), labels


def _make_streaking_axes(experiment: Experiment, size: tuple[int, ...]) -> tuple[transforms.Axis, ...]:
    """Return the energy axis of simulated traces, in eV, and their delay axis, in fs."""
    experiment = experiment.resize(size)
    bounds = experiment.energy_range, experiment.delays[[0, -1]].tolist()
    return tuple(
        transforms.Axis(start, stop, length, max_step=max_step)
        for (start, stop), length, max_step in zip(bounds, size, experiment.max_steps, strict=True)
    )


def _generate_streaking_traces(
    experiment: Experiment, device: str, size: tuple[int, ...], generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return photoelectron counts, and the XUV phase in radians. Only the counts depend on `device`."""
    experiment = experiment.resize(size)
    pulses = sampling.draw_pulses(experiment, CHUNK_SIZE, generator)
    counts = sampling.simulate_counts(experiment, pulses, generator, device)
    return counts, sampling.compute_target_phase(experiment, pulses.xuv)


def _generate_halligalli(size: tuple[int, ...], generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return HalliGalli images, and 1 where two corner shapes match."""
    indices = generator.initial_seed() * CHUNK_SIZE + torch.arange(CHUNK_SIZE)
    images = [transforms.resize_array(shapes.draw_halligalli(index)[0], size) for index in indices.tolist()]
    return torch.from_numpy(np.stack(images)).half(), indices % 2


class SimulatedSource(NamedTuple):
    """The generator and the defaults of a simulated dataset."""

    generate_chunk: Callable[
        [tuple[int, ...], torch.Generator], tuple[Tensor, Tensor]
    ]  # a chunk of (inputs, targets)
    default_size: tuple[int, int]
    default_sample_count: int
    schema_fields: dict[str, Any]  # the keyword arguments of `DataSchema` that describe the targets
    defaults: dict[str, Any]  # for options that the user does not set
    shifts: bool = True  # passed to `Architecture`
    make_axes: Callable[[tuple[int, ...]], tuple[transforms.Axis | None, ...]] = lambda size: (None, None)
    variant: str = ""  # part of the cache file's name and of the samples' names


def _make_streaking_source(experiment: Experiment, device: str) -> SimulatedSource:
    return SimulatedSource(
        functools.partial(_generate_streaking_traces, experiment, device),
        default_size=(experiment.energy_points, experiment.delay_points),
        default_sample_count=8000,
        schema_fields=dict(target_transform=transforms.SpectrumTransform(*experiment.phase_axis)),
        defaults={"normalise": "sample", "epochs": 8},
        make_axes=functools.partial(_make_streaking_axes, experiment),
        variant="" if experiment.is_default else f"-{experiment.compute_digest()}",
    )


SOURCES = {
    "fringes": SimulatedSource(
        _generate_fringes,
        default_size=(32, 32),
        default_sample_count=1280,
        schema_fields=dict(classes=FRINGE_CLASSES),
        defaults={"epochs": 10},
    ),
    "streaking": _make_streaking_source(Experiment(), "cpu"),
    "halligalli": SimulatedSource(
        _generate_halligalli,
        default_size=(shapes.IMAGE_SIZE, shapes.IMAGE_SIZE),
        default_sample_count=8000,
        schema_fields=dict(classes=HALLIGALLI_CLASSES),
        defaults={"boundary": "zeros"},
        shifts=False,
    ),
}


def _select_source(config: Config) -> SimulatedSource:
    if config.data != "streaking":
        return SOURCES[config.data]
    # A run that was trained with --device cuda is also evaluated on machines without a GPU.
    device = "cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu"
    return _make_streaking_source(load_experiment(config.experiment, config.size), device)


def simulate_dataset(config: Config) -> Dataset:
    """Generate the dataset `config.data`, or map its cache file, and split it."""
    source = _select_source(config)
    sample_count = config.samples or source.default_sample_count
    requested_size = config.size or source.default_size
    size = height, width = requested_size[0], requested_size[-1]
    if not 4 <= min(size) <= max(size) <= 1024:
        raise InputError(f"--size must be from 4 to 1024 for {config.data}; got {height}×{width}")

    def generate_chunk(chunk_index: int) -> np.ndarray:
        inputs, targets = source.generate_chunk(size, torch.Generator().manual_seed(chunk_index))
        return store.pack_records(inputs.view(CHUNK_SIZE, -1, *size).numpy(), targets.numpy())

    dtype, chunk_count = generate_chunk(0).dtype, -(-sample_count // CHUNK_SIZE)
    if sample_count * dtype.itemsize > MAX_DATASET_BYTES:
        raise InputError(
            f"{sample_count:,} samples of {height}×{width} exceed the limit, {MAX_DATASET_BYTES >> 30} GiB"
        )
    stem = f"{config.data}-{CACHE_VERSION}{source.variant}-{height}x{width}"
    path = store.get_store_directory() / f"{stem}-{chunk_count * CHUNK_SIZE}.bin"
    if not path.is_file() or path.stat().st_size != chunk_count * CHUNK_SIZE * dtype.itemsize:
        with atomic_io.atomic_write(path) as file:
            for chunk_index in track_progress(range(chunk_count), "Simulating"):
                file.write(generate_chunk(chunk_index).tobytes())
    indices = range(sample_count)
    samples = store.Samples(store.MappedFile.open(path), dtype).subset(indices)
    input_transform = transforms.ImageTransform(samples.shape, axes=source.make_axes(size))
    schema = DataSchema(input_transform, **source.schema_fields)
    names = [f"{stem}:{index + 1}" for index in indices]
    labels = [schema.classes[index % len(schema.classes)] if schema.classes else None for index in indices]
    split_names = splits.fill_splits(["train"] * sample_count, labels, groups=indices, config=config)
    # A name determines its sample's content, so it also serves as the digest.
    records = {name: SampleRecord(split, name) for name, split in zip(names, split_names, strict=True)}
    return Dataset(schema, samples, records, [f"Inputs: simulated, {input_transform.describe()}"])
