"""Dataset directories: dataset.json, validation, duplicates and splits."""

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sinbasis import InputError
from sinbasis.data import shapes
from sinbasis.tasks.segmentation import discovery, duplicates, patients, perturbations
from sinbasis.tasks.segmentation.cases import Case
from sinbasis.tasks.segmentation.task import SegmentationTask

from .phantoms import (
    SPACING,
    create_task,
    edit_description,
    make_phantom,
    write_dataset,
    write_nifti,
    write_scan,
)


def test_task_both_layouts_give_equal_cases_and_disjoint_folds(tmp_path):
    decathlon, nnunet = write_dataset(tmp_path / "a"), write_dataset(tmp_path / "b", nnunet_layout=True)
    (nnunet / "imagesTr" / "._c0_0000.nii.gz").write_text("macOS metadata")
    fingerprint = create_task(nnunet).compute_fingerprint()
    assert (
        create_task(decathlon).compute_fingerprint()
        == fingerprint
        != create_task(nnunet, seed=1).compute_fingerprint()
    )
    test_names = [
        name for fold in range(5) for name in get_split_names(create_task(decathlon, fold=fold))["test"]
    ]
    assert sorted(test_names) == [f"c{index}" for index in range(10)]


@pytest.mark.parametrize(
    ("stem", "corrupt", "message"),
    [
        (
            "labelsTr/c3",
            lambda image, mask: (mask[1:], SPACING),
            r"labelsTr/c3.nii.gz has the shape \(15, 16, 8\)",
        ),
        (
            "labelsTr/c3",
            lambda image, mask: (mask, (1, 1, 2.5)),
            "labelsTr/c3.nii.gz and .* have different affines",
        ),
        (
            "labelsTr/c3",
            lambda image, mask: (mask // 2, SPACING),
            r"c3.nii.gz holds the label 1, and dataset.json lists",
        ),
        (
            "imagesTr/c3",
            lambda image, mask: (image * np.nan, SPACING),
            r"c3.nii.gz holds nan at the voxel \(0, 0, 0\)",
        ),
        (
            "imagesTr/c3",
            lambda image, mask: (image[..., 0], SPACING),
            "c3.nii.gz has 1 modalities, and the dataset has 2",
        ),
    ],
)
def test_task_invalid_case_raises_with_file_name(tmp_path, stem, corrupt, message):
    write_nifti(write_dataset(tmp_path) / f"{stem}.nii.gz", *corrupt(*make_phantom(3)))
    with pytest.raises(InputError, match=message):
        create_task(tmp_path)


def test_task_missing_and_truncated_files_are_reported_in_one_error(tmp_path):
    (write_dataset(tmp_path) / "labelsTr/c1.nii.gz").unlink()
    (tmp_path / "imagesTr/c2.nii.gz").write_bytes((tmp_path / "imagesTr/c2.nii.gz").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"there is no file .*c1.nii.gz\n.*c2.nii.gz can't be read"):
        create_task(tmp_path)


def test_synthshape_color_is_independent_of_class_and_perturbations_warp_mask():
    samples = [shapes.draw_synthshape(index) for index in range(200)]
    images, masks = (np.stack(arrays) for arrays in zip(*samples, strict=True))
    mean_colors = np.array([np.moveaxis(images, 1, -1)[masks == label].mean(0) for label in range(1, 6)])
    assert np.ptp(mean_colors) < 0.12
    assert images[:, 0][masks == 0].std() == pytest.approx(0.2, abs=0.002)
    case = Case("a", (masks[:1] > 0).astype("f4"), masks[0], (1, 1))
    for name, perturbation in perturbations.IMAGE_PERTURBATIONS.items():
        perturbed = perturbation.apply(case, perturbation.levels[-1])
        assert not np.array_equal(perturbed.image, case.image)
        assert name == "noise" or ((perturbed.image[0] > 0.5) == (perturbed.mask > 0)).mean() > 0.98


def test_halligalli_label_is_whether_two_corners_match():
    rng = np.random.default_rng(0)
    for has_match in (False, True):
        corner_classes = np.array([shapes.sample_corner_classes(rng, has_match) for _ in range(500)])
        assert {len(set(row)) for row in corner_classes} == {4 - has_match}
        assert all(np.ptp(np.bincount(corner)) < 50 for corner in corner_classes.T)
    task = create_task("halligalli", model="sonic", samples=20)
    assert task.resolve_settings()["architecture"]["boundary"] == "zeros"
    assert task.splits["train"][:][1].float().mean() == 0.5


def write_case(root, name, image, mask, suffix=".nii.gz", affine=None):
    """Add a case to a dataset in nnU-Net's layout."""
    write_scan(root / f"labelsTr/{name}{suffix}", mask, affine)
    write_scan(root / f"imagesTr/{name}{suffix}", image, affine)


def get_split_names(task):
    return {split: {record.name for record in cases.records} for split, cases in task.splits.items()}


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd", ".hdr"])
def test_task_file_ending_selects_format_with_same_digests(tmp_path, suffix):
    expected_records = (
        create_task(write_dataset(tmp_path, nnunet_layout=True, case_count=3)).splits["train"].records
    )
    for path in list(tmp_path.glob("*/*.nii.gz")):
        write_scan(
            path.with_name(path.name.replace(".nii.gz", suffix)), np.asarray(nibabel.load(path).dataobj)
        )
        path.write_bytes(b"")
    with pytest.raises(InputError, match=r"have the same stem; set file_ending"):
        create_task(tmp_path)
    edit_description(tmp_path, file_ending=suffix)
    assert [
        (record.digest, record.target_digest) for record in create_task(tmp_path).splits["train"].records
    ] == [(record.digest, record.target_digest) for record in expected_records]


def test_task_unsupported_file_ending_raises_with_suffixes(tmp_path):
    for path in list(write_dataset(tmp_path, nnunet_layout=True, case_count=1).glob("*/*.nii.gz")):
        path.rename(path.with_suffix(".png"))
    with pytest.raises(InputError, match=r"only files such as c0_0000.nii.png; a scan must be .*\.nrrd"):
        create_task(tmp_path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('{"labels": {"background": 0, "a": 2}, "channel_names": {"0": "T1", "1": "T2"}}', "utf-8-sig"),
        ('{"Labels": {"background": "0", "a": " 2"}, "channelNames": ["T1", "T2"]}', "utf-16"),
        ('{"LABELS": {"2": "a"}, "Modality": {"1": "T2", "0": "T1"}}', "utf-8"),
        ('{"labels": {"a": 2.0}, "Channel Names": {"0": "T1", "1": "T2"}}', "utf-8"),
    ],
)
def test_list_cases_any_spelling_of_description_gives_same_listing(tmp_path, text, encoding):
    (write_dataset(tmp_path, nnunet_layout=True, case_count=1) / "dataset.json").write_text(text, encoding)
    listing = discovery.list_cases(tmp_path)
    assert (listing.labels, listing.modalities) == ({0: "background", 2: "a"}, ["T1", "T2"])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ('{"a": 1, "b": 1}', "'a' and 'b' have the same id, 1"),
        ('{"a": 1, "a": 2}', "the key 'a' has two values"),
        ('{"1": null}', "the name of the id 1 is null"),
        ('{"a": 1.5}', "non-negative integer; got 1.5"),
        ('{"a": 1, "Ignore": 2}', "with an ignore label"),
    ],
)
def test_list_cases_ambiguous_labels_raise_with_cause(tmp_path, labels, message):
    (tmp_path / "dataset.json").write_text(f'{{"labels": {labels}, "modality": ["CT"]}}')
    with pytest.raises(InputError, match=message):
        discovery.list_cases(tmp_path)


def test_task_case_with_wrong_unit_raises_with_name_and_spacings(tmp_path):
    write_case(
        write_dataset(tmp_path, nnunet_layout=True),
        "large",
        *make_phantom(20),
        affine=np.diag([1e3, 1e3, 2e3, 1]),
    )
    with pytest.raises(InputError, match=r"large has a spacing of 1000×1000×2000 mm, .* median is 1×1×2 mm"):
        create_task(tmp_path)


def test_target_digest_changed_mask_or_spacing_differs(tmp_path):
    image, mask = make_phantom(20)
    write_dataset(tmp_path, nnunet_layout=True, case_count=2)
    digests = []
    for case_mask, thickness in ((mask, 2), (mask[::-1], 2), (mask, 2.1)):
        write_case(tmp_path, "new", image, case_mask, affine=np.diag([1, 1, thickness, 1]))
        records = (record for split in create_task(tmp_path).splits.values() for record in split.records)
        digests += [(record.digest, record.target_digest) for record in records if record.name == "new"]
    assert [len(set(column)) for column in zip(*digests, strict=True)] == [1, 3]


@settings(max_examples=15, derandomize=True)
@given(
    size=st.tuples(*[st.integers(4, 12)] * 3),
    axes=st.permutations([1, 2, 3]),
    flipped_axes=st.sets(st.integers(1, 3)),
)
def test_find_copies_any_orientation_after_quantization_finds_only_copy(size, axes, flipped_axes):
    image, other = np.random.default_rng(0).normal(size=(2, 2, *size))
    copy = np.flip((image * 30).round() / 30, tuple(flipped_axes)).transpose(0, *axes)
    with_lesion = image.copy()
    with_lesion[0, 0, 0, 0] += 3
    assert duplicates.find_copies([other, image, with_lesion, copy]) == {3: 1}


@pytest.mark.parametrize(
    ("first", "second", "is_same_patient"),
    [
        ("patient001_frame01", "patient001_frame12", True),
        ("sub-07_ses-1_T1w", "sub-07_ses-2_T1w", True),
        ("Subject12", "subject12_left", True),
        ("0041_ED", "0041_ES", True),
        ("case_3_visit1", "case_3_visit2", True),
        ("BraTS-GLI-00012-000", "BraTS-GLI-00012-001", True),
        ("patient_1", "patient_12", False),
        ("site1_patient1_a", "site2_patient1_a", False),
        ("hippocampus_001", "hippocampus_003", False),
        ("site1_scan_001", "site1_scan_002", False),
    ],
)
def test_parse_patient_id_common_names_identify_patient(first, second, is_same_patient):
    assert (patients.parse_patient_id(first) == patients.parse_patient_id(second)) == is_same_patient


@pytest.mark.parametrize("source", ["name", "header", "description"])
def test_task_cases_of_one_patient_share_split(tmp_path, source):
    write_dataset(tmp_path, case_count=0)
    entries, patient_by_name = [], {}
    for index in range(18):
        name = f"patient{index // 3}_{index}" if source == "name" else f"c{index}"
        write_case(tmp_path, name, *make_phantom(index), suffix=".mha")
        entries.append({"image": f"imagesTr/{name}.mha", "label": f"labelsTr/{name}.mha"})
        entries[-1] |= {"Subject": index // 3} if source == "description" else {}
        field = f"0010|0020 = {index // 3 if source == 'header' else 'Anonymous'}\nDimSize"
        path = tmp_path / entries[-1]["image"]
        path.write_bytes(path.read_bytes().replace(b"DimSize", field.encode(), 1))
        patient_by_name[name] = index // 3
    edit_description(tmp_path, training=entries)
    task = create_task(tmp_path, val_fraction=0.2)
    patient_counts = [
        len({patient_by_name[name] for name in names}) for names in get_split_names(task).values()
    ]
    assert patient_counts == [3, 1, 2]
    assert "18 cases of 6 patients, split by patient" in task.describe_problem(task.resolve_settings())
    assert len({record.group for record in task.get_records().values()}) == 6
    ungrouped_task = create_task(tmp_path, group="none")
    assert len({patient_by_name[name] for name in get_split_names(ungrouped_task)["test"]}) > 2


def test_task_inexact_copy_is_excluded_unless_resumed_run_has_format_2(tmp_path):
    image, mask = make_phantom(3)
    quantized_image = (255 * (image - image.min((0, 1, 2))) / np.ptp(image, (0, 1, 2))).round().astype("u1")
    write_case(
        write_dataset(tmp_path, nnunet_layout=True), "c3_visit2", quantized_image[::-1], mask[::-1], ".nrrd"
    )
    task = create_task(tmp_path)
    assert set().union(*get_split_names(task).values()) == {f"c{index}" for index in range(10)}
    saved_config = task.resolve_settings() | {"format": 3}
    assert SegmentationTask(task.config, saved_config).compute_fingerprint() == task.compute_fingerprint()
    saved_config["format"] = 2
    assert get_split_names(SegmentationTask(task.config, saved_config))["test"] == {"c3", "c7", "c5"}


def test_describe_problem_names_cases_modalities_grids_labels_and_patch(tmp_path):
    write_case(
        write_dataset(tmp_path, nnunet_layout=True),
        "thick",
        *make_phantom(20, (20, 16, 6)),
        affine=np.diag([1, 1, 2.5, 1]),
    )
    task = create_task(tmp_path)
    assert task.describe_problem(task.resolve_settings()).split("; ", 2) == [
        "Learning 2 classes (2 =bright, 255 dark) from 11 cases",
        "modalities T1, T2",
        "size 16×16×8 (median; from 16×16×6 to 20×16×8); spacing 1×1×2 mm (median; from 1×1×2 to 1×1×2.5); "
        "patch 16×16×8",
    ]
