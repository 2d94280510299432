"""Loads the cases that a run may be evaluated on."""

from dataclasses import replace
from pathlib import Path

from ... import InputError, log_info
from ...data.inspection import ErrorCollector
from ..evaluation import HeldOutFilter
from . import cases, compatibility, discovery, duplicates, scans
from .cases import Case, Cases
from .model import Segmenter


def _read_candidates(model: Segmenter, held_out: HeldOutFilter) -> Cases:
    """Read the run's test cases or, for external data, every case, with the run's classes and channels."""
    dataset_name, run_config = held_out.config.data, model.run_config
    if dataset_name == "synthshape":
        return cases.generate_cases(held_out.config)
    listing = discovery.list_cases(Path(dataset_name))
    if held_out.is_external_data:
        return cases.read_cases(compatibility.align_listing(listing, run_config, dataset_name))
    compatibility.check_labels_and_modalities(run_config, listing.labels, listing.modalities, dataset_name)
    case_files = [files for files in listing.cases if files.name in held_out.test_records]
    return cases.read_cases(listing._replace(cases=case_files), trust_sform=run_config["format"] == 2)


def _read_original_cases(model: Segmenter, held_out: HeldOutFilter, test_cases: Cases) -> list[Case]:
    """Read the training and validation cases of the run's own dataset that have a test case's size."""
    root, sizes = Path(model.run_config["data"]), {tuple(sorted(case.mask.shape)) for case in test_cases}
    if root.resolve() == Path(held_out.config.data).resolve():
        return []
    try:
        listing = discovery.list_cases(root)
        case_files = [
            files
            for files in listing.cases
            if files.name not in held_out.test_records
            and tuple(sorted(scans.Scan.open(files.mask_path, trust_sform=True).size)) in sizes
        ]
        if not case_files:
            return []
        original_cases = cases.read_cases(listing._replace(cases=case_files), trust_sform=True)
    except InputError:
        log_info(f"{root} is no longer readable, so only exact copies of its training cases are excluded")
        return []
    records, seen_digests = (
        original_cases.records,
        {record.digest for record in held_out.seen_records.values()},
    )
    return [
        case for case, record in zip(original_cases, records, strict=True) if record.digest in seen_digests
    ]


def _exclude_related_cases(
    test_cases: Cases, candidates: Cases, model: Segmenter, held_out: HeldOutFilter
) -> Cases:
    """Exclude copies of other cases, and the patients of those `candidates` that training used."""
    test_digests = {record.digest for record in test_cases.records}
    used_cases = replace(
        candidates, records=[record for record in candidates.records if record.digest not in test_digests]
    )
    used_groups = (
        {record.group for record in used_cases.records} if held_out.config.group != "none" else set()
    )
    used_images = [case.image for case in (*used_cases, *_read_original_cases(model, held_out, test_cases))]
    copy_indices = duplicates.find_copies([*used_images, *(case.image for case in test_cases)]).keys()
    unrelated_cases = test_cases.subset(
        index
        for index, record in enumerate(test_cases.records)
        if len(used_images) + index not in copy_indices and record.group not in used_groups
    )
    if not unrelated_cases:
        raise InputError(f"every case of {held_out.config.data} has an image or a patient that training used")
    if excluded_count := len(test_cases) - len(unrelated_cases):
        log_info(f"Skipped {excluded_count} cases, as copies or as cases of a patient that training used")
    return unrelated_cases


def load_test_cases(model: Segmenter, held_out: HeldOutFilter) -> Cases:
    """Load the held-out cases, and check that `model` can segment each."""
    candidates = _read_candidates(model, held_out)
    is_grouped = held_out.config.group != "none"
    records = {record.name: record.make_sample_record("test", is_grouped) for record in candidates.records}
    test_cases = candidates.subset(held_out.select_indices(records))
    with ErrorCollector() as errors:
        for record in test_cases.records:
            with errors.collect(held_out.config.data):
                model.check_grid(record.name, record.shape[1:], record.spacing)
    if held_out.is_external_data and held_out.config.data != "synthshape":
        test_cases = _exclude_related_cases(test_cases, candidates, model, held_out)
        log_info(f"Evaluating the {len(test_cases):,} of {len(candidates):,} cases that training did not use")
    return test_cases
