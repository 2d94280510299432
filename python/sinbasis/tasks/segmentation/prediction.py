"""Masks for new scans and images, on each input's own grid and with the dataset's label ids."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ... import InputError
from ...data import discovery, readers, transforms
from ...data.inspection import ErrorCollector, track_progress
from ...utils import atomic_io
from . import formats, scans
from .discovery import group_files_by_case
from .model import Segmenter


class _InputCase(NamedTuple):
    """A standardized input, and a function that writes a mask on the grid of its source file."""

    image: np.ndarray
    spacing: Sequence[float]
    write_mask: Callable[[np.ndarray, Path], None]


def _write_png_mask(mask: np.ndarray, path: Path) -> None:
    with atomic_io.atomic_write(path) as file:
        Image.fromarray(mask).save(file, "png")


def _make_name_collision_error(first_path: Path, second_path: Path) -> InputError:
    return InputError(f"{first_path} and {second_path} have the same mask filename; predict them separately")


def _read_image_case(paths: Sequence[Path], model: Segmenter) -> _InputCase:
    if len(paths) > 1:
        raise _make_name_collision_error(paths[0], paths[1])
    sample = readers.read_sample(paths[0])
    transform = transforms.ImageTransform((model.channel_count, *sample.metadata.shape[1:]))
    (window,) = transforms.apply_transform(transform, sample, str(paths[0]))
    return _InputCase(scans.standardize_channels(window.values), model.layout.spacing, _write_png_mask)


def _read_scan_case(paths: Sequence[Path], model: Segmenter) -> _InputCase:
    case_scans = scans.open_case_scans(paths, model.channel_count)
    model.check_grid(str(paths[0]), case_scans[0].size, case_scans[0].spacing)
    return _InputCase(scans.load_image(case_scans), case_scans[0].spacing, case_scans[0].write_mask)


def _group_scans_by_case(paths: Iterable[Path], channel_count: int) -> Iterator[tuple[str, list[Path]]]:
    """Yield each case's mask filename and files. A case stored in several formats gets a mask in each."""
    for case_path, files in group_files_by_case(paths, channel_count).items():
        has_one_format = len(set(map(formats.get_scan_stem, files))) == len(files)
        files_by_suffix: dict[str, list[Path]] = {}
        for path in files:
            files_by_suffix.setdefault(
                formats.get_scan_suffix(files[0] if has_one_format else path), []
            ).append(path)
        yield from ((case_path.name + suffix, case_files) for suffix, case_files in files_by_suffix.items())


def _find_cases(input_paths: Sequence[Path], channel_count: int, is_2d: bool) -> dict[str, list[Path]]:
    """Return the input files of each case, by the filename of its mask."""

    def is_supported(path: Path) -> bool:
        return (
            path.suffix.lower() in readers.SUPPORTED_SUFFIXES if is_2d else bool(formats.get_scan_stem(path))
        )

    input_files: set[Path] = set()
    for path in input_paths:
        paths = discovery.walk_directory(path, False) if path.is_dir() else [formats.get_header_path(path)]
        if not (files := set(filter(is_supported, paths))):
            expected_kind = "an image" if is_2d else f"a scan ({', '.join(formats.SCAN_SUFFIXES)})"
            raise InputError(f"{path} is not {expected_kind}, or a directory that contains one")
        input_files |= files
    named_cases = (
        ((f"{case_path.name}.png", paths) for case_path, paths in group_files_by_case(input_files, 0).items())
        if is_2d
        else _group_scans_by_case(input_files, channel_count)
    )
    files_by_mask_name: dict[str, list[Path]] = {}
    for mask_name, case_files in named_cases:
        if mask_name in files_by_mask_name:
            raise _make_name_collision_error(files_by_mask_name[mask_name][0], case_files[0])
        files_by_mask_name[mask_name] = case_files
    return files_by_mask_name


def predict_masks(
    model: Segmenter, input_paths: Sequence[Path], output_directory: Path
) -> list[dict[str, Any]]:
    """Write a mask for each case to `output_directory`, and return the input path and the mask path of each.

    Every case is read once before any mask is written, so an invalid case leaves no partial output.
    """
    is_2d = len(model.layout.patch) == 2
    files_by_mask_name = _find_cases(input_paths, model.channel_count, is_2d)
    read_case = _read_image_case if is_2d else _read_scan_case
    with ErrorCollector() as errors:
        for case_files in track_progress(files_by_mask_name.values(), "Checking"):
            with errors.collect():
                read_case(case_files, model)
    label_ids = np.array(list(model.labels), np.min_scalar_type(max(model.labels)))
    for mask_name, case_files in track_progress(files_by_mask_name.items(), "Segmenting"):
        case = read_case(case_files, model)
        case.write_mask(label_ids[model.segment(case.image, case.spacing)], output_directory / mask_name)
    return [
        {"file": str(case_files[0]), "prediction": str(output_directory / mask_name)}
        for mask_name, case_files in files_by_mask_name.items()
    ]
