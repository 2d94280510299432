"""Finds the cases of a dataset directory in the Medical Segmentation Decathlon or nnU-Net v2 layout."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ... import InputError
from ...data.readers.directories import list_visible_files
from .formats import SCAN_SUFFIXES, get_header_path, get_scan_stem, get_scan_suffix
from .patients import PATIENT_KEYS

MAX_LABEL_COUNT = 256


class CaseFiles(NamedTuple):
    name: str
    image_paths: list[Path]
    mask_path: Path
    patient_id: str | None = None


class CaseListing(NamedTuple):
    cases: list[CaseFiles]
    labels: dict[int, str]  # names by label id, in the order of the classes; the first is the background
    modalities: list[str]
    channel_order: list[int] | None = None  # the stored index of each of `modalities`, if they are reordered


def group_files_by_case(paths: Iterable[Path], channel_count: int) -> dict[Path, list[Path]]:
    """Group nnU-Net's per-modality files, CASE_0000, CASE_0001 and so on, under the path DIRECTORY/CASE.

    A file without such a suffix, or whose modality index is not below `channel_count`, is a case by itself.
    """
    paths_by_case: dict[Path, list[Path]] = {}
    for path in sorted(paths):
        stem = get_scan_stem(path) or path.stem
        match = re.fullmatch(r"(.+)_(\d{4})", stem)
        case_name = match[1] if match and int(match[2]) < channel_count else stem
        paths_by_case.setdefault(path.with_name(case_name), []).append(path)
    return paths_by_case


def _reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} has two values, {values[key]!r} and {value!r}")
    return values


def _normalize_keys(mapping: dict[str, Any]) -> dict[str, Any]:
    """Convert the keys to lowercase, without separators, so that channelNames matches channel_names."""
    return _reject_repeated_keys(
        [(re.sub(r"[-_\s]", "", key.lower()), value) for key, value in mapping.items()]
    )


def _parse_id(value: Any) -> int:
    if not re.fullmatch(r"\d+(\.0*)?", str(value).strip()):
        raise ValueError(f"a label id or a channel index must be a non-negative integer; got {value!r}")
    return int(float(value))


def _index_names(pairs: Iterable[tuple[Any, Any]]) -> dict[int, str]:
    """Return names by ascending id, from (id, name) pairs."""
    names: dict[int, str] = {}
    for key, name in pairs:
        if (index := _parse_id(key)) in names:
            raise ValueError(f"{names[index]!r} and {name!r} have the same id, {index}")
        if name is None:
            raise ValueError(f"the name of the id {index} is null")
        names[index] = str(name).strip()
    return dict(sorted(names.items()))


def _parse_modalities(modalities: dict[str, str] | list[str]) -> list[str]:
    pairs = enumerate(modalities) if isinstance(modalities, list) else modalities.items()
    return list(_index_names(pairs).values())


def _parse_labels(labels: dict[str, Any]) -> dict[int, str]:
    """Return names by label id, from the Decathlon's {id: name} or nnU-Net's {name: id or ids}."""
    has_id_values = any(isinstance(value, int | list) for value in labels.values())
    if all(key.strip().isdecimal() for key in labels) and not has_id_values:
        return _index_names(labels.items())
    if "ignore" in (name.strip().lower() for name in labels):
        raise ValueError("partially labeled cases, with an ignore label, are not supported")
    # A region is a list of ids. An id that occurs only in regions is named by its number.
    regions = [value for value in labels.values() if isinstance(value, list)]
    default_names = {label_id: str(label_id) for region in regions for label_id in map(_parse_id, region)}
    return default_names | _index_names(
        (value, name) for name, value in labels.items() if not isinstance(value, list)
    )


def _parse_case(root: Path, entry: dict[str, Any], name: str | None = None) -> CaseFiles:
    """Parse a case that dataset.json lists. Without `name`, it is named after its first image."""

    def resolve_path(relative_path: str) -> Path:
        return get_header_path(root / relative_path.strip().replace("\\", "/"))

    entry = _normalize_keys(entry)
    images = entry.get("images") or entry["image"]
    paths = [resolve_path(path) for path in ([images] if isinstance(images, str) else images)]
    keys = _normalize_keys(dict.fromkeys(PATIENT_KEYS))
    patient_id = next((str(entry[key]).strip() for key in keys if entry.get(key) is not None), None)
    name = name or get_scan_stem(paths[0]) or paths[0].name
    return CaseFiles(name, paths, resolve_path(entry["label"]), patient_id)


def _list_scans(directory: Path, file_ending: str) -> dict[str, Path]:
    """Return the scans in `directory` by stem. `file_ending` selects among the formats of one stem."""
    paths = list_visible_files(directory)
    paths_by_stem: dict[str, list[Path]] = {}
    for path in paths:
        if stem := get_scan_stem(path):
            paths_by_stem.setdefault(stem, []).append(path)
    if paths and not paths_by_stem:
        raise InputError(
            f"{directory} has no scan, only files such as {paths[0].name}; "
            f"a scan must be {', '.join(SCAN_SUFFIXES)}"
        )
    selected_paths = {}
    for stem, candidates in paths_by_stem.items():
        matches = [path for path in candidates if get_scan_suffix(path).lower() == file_ending] or candidates
        if len(matches) > 1:
            raise InputError(
                f"{matches[0]} and {matches[1]} have the same stem; set file_ending in dataset.json"
            )
        selected_paths[stem] = matches[0]
    return selected_paths


def _find_case_files(root: Path, description: dict[str, Any], channel_count: int) -> list[CaseFiles]:
    """Return the cases that dataset.json lists or, if it has no list, those in imagesTr and labelsTr."""
    if "training" in description:
        return [_parse_case(root, entry) for entry in description["training"]]
    if "dataset" in description:
        return [_parse_case(root, entry, name) for name, entry in description["dataset"].items()]
    image_directory, mask_directory = root / "imagesTr", root / "labelsTr"
    file_ending = "." + str(description.get("fileending")).strip().lower().lstrip(".")
    images = group_files_by_case(_list_scans(image_directory, file_ending).values(), channel_count)
    masks = _list_scans(mask_directory, file_ending)
    if names_without_image := masks.keys() - {case.name for case in images}:
        raise InputError(f"{masks[min(names_without_image)]} has no image in {image_directory}")
    if images_without_mask := [paths[0] for case, paths in images.items() if case.name not in masks]:
        raise InputError(f"{images_without_mask[0]} has no mask in {mask_directory}")
    return [CaseFiles(case.name, paths, masks[case.name]) for case, paths in images.items()]


def list_cases(root: Path) -> CaseListing:
    """List the cases, labels and modalities of a dataset. `root` is its directory or its dataset.json."""
    json_path = root if root.name == "dataset.json" else root / "dataset.json"
    if not json_path.is_file():
        raise InputError(
            f"--data must be synthshape, or a Decathlon or nnU-Net directory; there is no {json_path}"
        )
    try:
        description = _normalize_keys(
            json.loads(json_path.read_bytes(), object_pairs_hook=_reject_repeated_keys)
        )
        if not (modality_field := description.get("channelnames") or description.get("modality")):
            raise ValueError("it must list the modalities under channel_names or modality")
        modalities = _parse_modalities(modality_field)
        labels = dict(sorted(({0: "background"} | _parse_labels(description["labels"])).items()))
        if not 2 <= len(labels) <= MAX_LABEL_COUNT:
            raise ValueError(f"it must have 2 to {MAX_LABEL_COUNT} label ids; got {list(labels)}")
        cases = _find_case_files(json_path.parent, description, len(modalities))
        if repeated_names := [
            name for name, count in Counter(case.name for case in cases).items() if count > 1
        ]:
            raise ValueError(f"two cases have the same name, {repeated_names[0]}")
        return CaseListing(sorted(cases), labels, modalities)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{json_path} lacks the key {error}") from None
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{json_path} is invalid: {error}") from None
