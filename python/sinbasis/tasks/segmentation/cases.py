"""Validated, standardized cases, stored in one memory-mapped file."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ... import InputError, log_info
from ...config import Config
from ...data import shapes
from ...data.inspection import ErrorCollector, track_progress
from ...data.records import SampleRecord
from ...data.store import MappedFile
from . import discovery, duplicates, patients, scans

VOXELS_PER_CLASS = 256  # About this many coordinates of each class are kept, to center patches on.
LABEL_TOLERANCE = 1e-3  # A NIfTI file's scale factor can make the label ids inexact.


class Case(NamedTuple):
    name: str
    image: np.ndarray  # (channels, *size)
    mask: np.ndarray  # class indices, as uint8
    spacing: tuple[float, ...]
    patient_id: str | None = None  # from dataset.json or the header


@dataclass(frozen=True)
class CaseRecord:
    """The metadata of a stored case."""

    name: str
    digest: str  # of the image
    target_digest: str  # of the mask and the spacing
    group: str  # the same for the cases of one patient
    shape: tuple[int, ...]  # of the image
    spacing: tuple[float, ...]
    offset: int  # of the image in the file, in bytes; the mask follows the image
    foreground_voxels: list[np.ndarray]  # coordinates (count, rank), for each foreground class in the case

    def make_sample_record(self, split_name: str, is_grouped: bool) -> SampleRecord:
        """Return what a run records about this case. A group that is only the case's name is omitted."""
        has_patient = is_grouped and self.group != self.name.lower()
        return SampleRecord(split_name, self.digest, self.target_digest, self.group if has_patient else None)


@dataclass(frozen=True)
class Cases:
    """A sequence of cases whose arrays are views of `file`."""

    file: MappedFile
    records: list[CaseRecord]
    labels: dict[int, str]
    modalities: list[str]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, case_index: int) -> Case:
        record = self.records[case_index]
        image = np.ndarray(record.shape, np.float32, self.file.bytes, record.offset)
        mask = np.ndarray(record.shape[1:], np.uint8, self.file.bytes, record.offset + image.nbytes)
        return Case(record.name, image, mask, record.spacing)

    def __iter__(self) -> Iterator[Case]:
        return map(self.__getitem__, range(len(self)))

    def subset(self, case_indices: Iterable[int]) -> "Cases":
        """Select cases by index. The result shares `file`."""
        records = [self.records[case_index] for case_index in case_indices]
        return Cases(self.file, records, self.labels, self.modalities)


def remove_copies(cases: Cases) -> Cases:
    """Remove each case whose image is an earlier one's in another orientation, scale or precision."""
    original_by_copy = duplicates.find_copies([case.image for case in cases])
    for copy, original in sorted(original_by_copy.items()):
        log_info(f"Skipped {cases[copy].name}, whose image duplicates that of {cases[original].name}")
    return cases.subset(index for index in range(len(cases)) if index not in original_by_copy)


def _compute_target_digest(mask: np.ndarray, spacing: Sequence[float]) -> str:
    """Hash a contiguous mask and its spacing, which is rounded because formats differ in precision."""
    hasher = hashlib.sha256(mask.data)
    hasher.update(" ".join(f"{length:.5g}" for length in spacing).encode())
    return hasher.hexdigest()[:24]


def _sample_foreground_voxels(mask: np.ndarray, class_count: int) -> list[np.ndarray]:
    """Return the coordinates of evenly strided voxels of each foreground class that `mask` contains."""
    voxels_by_class = []
    for class_index in range(1, class_count):
        if len(flat_indices := np.flatnonzero(mask == class_index)):
            stride = len(flat_indices) // VOXELS_PER_CLASS | 1
            voxels_by_class.append(np.stack(np.unravel_index(flat_indices[::stride], mask.shape), 1))
    return voxels_by_class


def _store_cases(cases: Iterable[Case], labels: dict[int, str], modalities: list[str]) -> Cases:
    """Write the cases to a memory-mapped file, skipping those whose image duplicates an earlier one."""
    records: dict[str, CaseRecord] = {}  # by digest
    patient_ids: list[str | None] = []

    def iterate_arrays() -> Iterator[np.ndarray]:
        offset = 0
        for case in cases:
            image, mask = np.ascontiguousarray(case.image), np.ascontiguousarray(case.mask)
            if (digest := hashlib.sha256(image.data).hexdigest()[:24]) in records:
                log_info(f"Skipped {case.name}, whose image duplicates that of {records[digest].name}")
                continue
            voxels = _sample_foreground_voxels(mask, len(labels))
            records[digest] = CaseRecord(
                name=case.name,
                digest=digest,
                target_digest=_compute_target_digest(mask, case.spacing),
                group=case.name,
                shape=image.shape,
                spacing=case.spacing,
                offset=offset,
                foreground_voxels=voxels,
            )
            patient_ids.append(case.patient_id)
            padding = np.zeros(-mask.nbytes % 4, np.uint8)  # aligns the next float32 image
            yield from (image, mask, padding)
            offset += image.nbytes + mask.nbytes + padding.nbytes

    file = MappedFile.write(iterate_arrays())  # This fills `records`.
    groups = patients.assign_groups([record.name for record in records.values()], patient_ids)
    grouped_records = [
        replace(record, group=group) for record, group in zip(records.values(), groups, strict=True)
    ]
    return Cases(file, grouped_records, labels, modalities)


def _read_mask(scan: scans.Scan, label_ids: Sequence[int]) -> np.ndarray:
    """Read a mask, and map each label id to its index in `label_ids`."""
    if scan.channel_count > 1:
        raise InputError(
            f"{scan.path} has {scan.channel_count} channels; a mask must have one channel of label ids"
        )
    values, mask = scan.read_values()[0], np.empty(scan.size, np.uint8)
    order = np.argsort(label_ids)
    for mask_plane, id_plane in zip(mask, values, strict=True):
        ranks = np.searchsorted(label_ids, id_plane - LABEL_TOLERANCE, sorter=order)
        mask_plane[:] = order.take(ranks, mode="clip")
        unknown_ids = id_plane[np.abs(np.take(label_ids, mask_plane) - id_plane) > LABEL_TOLERANCE]
        if unknown_ids.size:
            raise InputError(
                f"{scan.path} holds the label {unknown_ids[0]:g}, and dataset.json lists {list(label_ids)}"
            )
    return mask


def _read_case(files: discovery.CaseFiles, listing: discovery.CaseListing, trust_sform: bool) -> Case:
    image_scans = scans.open_case_scans(files.image_paths, len(listing.modalities), trust_sform)
    mask_scan = scans.Scan.open(files.mask_path, trust_sform)
    image_scans[0].check_same_grid(mask_scan)
    image, mask = scans.load_image(image_scans), _read_mask(mask_scan, list(listing.labels))
    if listing.channel_order and listing.channel_order != sorted(listing.channel_order):
        image = image[listing.channel_order]
    patient_id = files.patient_id or image_scans[0].file.patient_id
    return Case(files.name, image, mask, image_scans[0].spacing, patient_id)


def read_cases(listing: discovery.CaseListing, trust_sform: bool = False) -> Cases:
    """Read, validate and store the listed cases. The errors of several cases are raised as one InputError.

    With `trust_sform`, the sform of a NIfTI file sets its spacing whatever its pixdim is.
    """

    def iterate_cases() -> Iterator[Case]:
        with ErrorCollector() as errors:
            for files in track_progress(listing.cases, "Reading"):
                with errors.collect():
                    case = _read_case(files, listing, trust_sform)
                    if not errors.messages:
                        yield case

    if not listing.cases:
        raise InputError("the dataset lists no cases")
    return _store_cases(iterate_cases(), listing.labels, listing.modalities)


def draw_synthetic_case(index: int) -> Case:
    """Generate the SynthShape case with this index."""
    image, mask = shapes.draw_synthshape(index)
    return Case(f"synthshape-{index + 1}", scans.standardize_channels(image), mask, (1.0, 1.0))


def generate_cases(config: Config) -> Cases:
    """Generate the SynthShape dataset."""
    cases = map(draw_synthetic_case, track_progress(range(config.samples or 1000), "Generating"))
    return _store_cases(cases, dict(enumerate(["background", *shapes.CLASS_NAMES])), ["red", "green", "blue"])
