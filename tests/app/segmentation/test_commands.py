"""Scans and masks, through `train`, `evaluate` and `predict`."""

import csv
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nibabel import orientations
from PIL import Image
from scipy.spatial.transform import Rotation

import sinbasis
from sinbasis import InputError, runs
from sinbasis.cli import main
from sinbasis.tasks.segmentation import patches
from sinbasis.tasks.segmentation.scans import Scan
from sinbasis.utils.atomic_io import read_json

from .phantoms import (
    LABELS,
    compute_min_dice,
    edit_description,
    make_phantom,
    write_dataset,
    write_nifti,
    write_scan,
)


def test_predict_any_stored_orientation_gives_same_mask(run_directory, tmp_path):
    spacing = 0.7, 0.9, 2.5
    image, true_mask = make_phantom(99, (23, 18, 7), spacing)
    affine = np.diag([*spacing, 1.0])
    affine[:3] = Rotation.from_euler("xz", [18, 7], degrees=True).as_matrix() @ affine[:3] + [0, 0, 0, 30]
    (tmp_path / "in").mkdir()
    for axis_codes in ("RAS", "LPS", "SLA"):
        transform = orientations.ornt_transform(*map(orientations.axcodes2ornt, ("RAS", axis_codes)))
        reoriented = nibabel.Nifti1Image(image, affine).as_reoriented(transform)
        nibabel.save(reoriented, tmp_path / "in" / f"{axis_codes}.nii.gz")
    masks = []
    for row in sinbasis.predict(run_directory, tmp_path / "in", tmp_path / "out"):
        source, prediction = nibabel.load(row["file"]), nibabel.load(row["prediction"])
        assert np.array_equal(prediction.affine, source.affine)
        assert (prediction.shape, prediction.get_data_dtype()) == (source.shape[:3], np.uint8)
        masks.append(np.asarray(nibabel.as_closest_canonical(prediction).dataobj))
    assert np.array_equal(masks[0], masks[1])
    assert np.array_equal(masks[0], masks[2])
    assert compute_min_dice(masks[0], true_mask) > 0.85


def test_predict_one_file_per_modality_gives_one_mask(run_directory, tmp_path):
    image, true_mask = make_phantom(50)
    for channel in range(2):
        write_nifti(tmp_path / f"new_000{channel}.nii", image[..., channel])
    input_paths = map(str, tmp_path.glob("*.nii"))
    assert main(["predict", str(run_directory), *input_paths, "--out", str(tmp_path / "out")]) == 0
    assert compute_min_dice(np.asarray(nibabel.load(tmp_path / "out" / "new.nii").dataobj), true_mask) > 0.85


def test_evaluate_segmenter_reports_each_case_and_class(run_directory, tmp_path):
    output_directory = tmp_path / "evaluation"
    assert main(["evaluate", str(run_directory), "--out", str(output_directory), "--samples", "1"]) == 0
    report = read_json(output_directory / "report.json")
    assert report["dice"] == read_json(run_directory / runs.METRICS_FILENAME)["test_dice"] > 0.85
    assert min(report["robustness"]["spacing"]["dice"]) > 0.75
    rows = list(csv.DictReader((output_directory / "cases.csv").read_text().splitlines()))
    assert [(row["label"], row["name"]) for row in rows] == [("2", "'=bright"), ("255", "dark")] * 2
    assert (output_directory / "overlays.png").exists()


@pytest.mark.slow
def test_export_segmenter_with_spacing_input_matches_eager(run_directory, tmp_path):
    assert max(sinbasis.export(run_directory, tmp_path / "export").values()) < 1e-4


@pytest.mark.usefixtures("default_sigint_handler")
def test_train_segmenter_with_validation_resumes_exactly(tmp_path, monkeypatch):
    from ..test_training import assert_same_run, interrupt_at_step

    monkeypatch.setattr(patches, "MIN_DRAW_COUNT", 1)
    options = {"model": "sonicnet", "data": write_dataset(tmp_path), "width": 2, "epochs": 2, "device": "cpu"}
    sinbasis.train(**options, val_fraction=0.2, out=tmp_path / "uninterrupted")
    with interrupt_at_step(4), pytest.raises(KeyboardInterrupt):
        sinbasis.train(**options, val_fraction=0.2, out=tmp_path / "resumed")
    sinbasis.train(out=tmp_path / "resumed", resume=True, device="cpu")
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_predict_image_input_writes_mask_image_of_same_size(tmp_path, monkeypatch):
    monkeypatch.setattr(patches, "MIN_DRAW_COUNT", 1)
    sinbasis.train(model="unet", data="synthshape", samples=10, epochs=1, width=2, out=tmp_path / "run")
    report = sinbasis.evaluate(tmp_path / "run", samples=1)
    assert set(report["robustness"]) == {"samples", "rotation", "shift", "scale", "distortion", "noise"}
    Image.effect_noise((70, 50), 30).save(tmp_path / "a.jpg")
    (row,) = sinbasis.predict(tmp_path / "run", tmp_path / "a.jpg", tmp_path / "out")
    with Image.open(row["prediction"]) as mask:
        assert (mask.size, mask.mode) == ((70, 50), "L")


@pytest.fixture
def copied_run(run_directory, tmp_path, monkeypatch):
    """A copy of the run, whose dataset is a copy in `tmp_path / "data"`. Plots are not rendered."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)
    config_path = shutil.copytree(run_directory, tmp_path / "run") / runs.CONFIG_FILENAME
    config_path.write_text(
        json.dumps(read_json(config_path) | {"data": str(write_dataset(tmp_path / "data"))})
    )
    return tmp_path / "run"


def test_predict_same_anatomy_in_any_format_gives_same_mask_in_that_format(run_directory, tmp_path):
    image, true_mask = make_phantom(60)
    for suffix in (".nii.gz", ".hdr", ".nrrd", ".nhdr", ".MHA", ".mhd"):
        write_scan(tmp_path / f"in/a{suffix}", image[::-1, ::-1], np.diag([-1.0, -1, 2, 1]))
    in_microns = nibabel.Nifti1Image(image, np.diag([1e3, 1e3, 2e3, 1]))
    in_microns.header.set_xyzt_units("micron")
    nibabel.save(in_microns, tmp_path / "in/a.nii")
    rows = sinbasis.predict(run_directory, tmp_path / "in", tmp_path / "out")
    mask_paths = [tmp_path / "out" / Path(row["file"]).name for row in rows]
    assert [row["prediction"] for row in rows] == list(map(str, mask_paths))
    masks = np.array([Scan.open(path).read_values()[0] for path in mask_paths])
    assert len(masks) == 7
    assert (masks == masks[0]).all()
    assert compute_min_dice(masks[0], true_mask) > 0.85


def test_predict_and_evaluate_spacing_in_wrong_unit_raise_before_writing(copied_run, tmp_path):
    data = write_dataset(tmp_path / "other", case_count=1)
    for directory, values in zip(("imagesTr", "labelsTr"), make_phantom(70), strict=True):
        write_nifti(data / directory / "c0.nii.gz", values, (1e3, 1e3, 2e3))
    with pytest.raises(InputError, match=r"c0.nii.gz has a spacing of 1000×1000×2000 mm"):
        sinbasis.predict(copied_run, data / "imagesTr", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="c0 has a spacing of 1000×1000×2000 mm"):
        sinbasis.evaluate(copied_run, data=data)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"labels": {"dark": 2, "=bright": 255}},
            "label 2 is '=bright' in the run and 'dark' in the dataset",
        ),
        ({"labels": LABELS | {7: "new"}}, "label 7 is absent in the run and 'new' in the dataset"),
        ({"modality": ["T2", "T1"]}, "modality 0 is 'T1' in the run and 'T2' in the dataset"),
    ],
)
def test_evaluate_and_resume_changed_description_raise_with_change(copied_run, tmp_path, changes, message):
    edit_description(tmp_path / "data", **changes)
    with pytest.raises(InputError, match=message):
        sinbasis.evaluate(copied_run)
    (copied_run / runs.METRICS_FILENAME).unlink()
    with pytest.raises(InputError, match=message):
        sinbasis.train(out=copied_run, resume=True)


def test_evaluate_with_data_maps_labels_and_modalities_by_name(copied_run, tmp_path):
    data = write_dataset(tmp_path / "other")
    for index in range(10):
        image, mask = make_phantom(index)
        write_nifti(data / f"imagesTr/c{index}.nii.gz", image[..., ::-1])
        write_nifti(data / f"labelsTr/c{index}.nii.gz", (5 * (mask == 2) + (mask == 255)).astype("u1"))
    edit_description(data, labels={"Dark": 1, "=bright": 5}, modality=["t2", "t1"])
    report = sinbasis.evaluate(copied_run, data=data, samples=1)
    assert report["dice_by_label"] == read_json(copied_run / runs.METRICS_FILENAME)["test_dice_by_label"]
    edit_description(data, labels={"dark": 1, "tumor": 5})
    with pytest.raises(InputError, match="label 5 is absent in the run and 'tumor' in the dataset"):
        sinbasis.evaluate(copied_run, data=data)


def test_evaluate_with_data_excludes_copies_and_patients_of_training_cases(copied_run, tmp_path):
    first, second, *_ = (int(name[1:]) for name in read_json(copied_run / runs.SAMPLES_FILENAME)["train"])
    data = write_dataset(tmp_path / "other", case_count=0)
    arrays_by_name = {
        "flipped": [values[::-1] for values in make_phantom(first)],
        "patient1_a": make_phantom(second),
        "patient1_b": make_phantom(80),
        "new": make_phantom(81),
    }
    for name, (image, mask) in arrays_by_name.items():
        write_scan(data / f"{name}.mha", image)
        write_scan(data / f"{name}-mask.mha", mask)
    edit_description(
        data, training=[{"image": f"{name}.mha", "label": f"{name}-mask.mha"} for name in arrays_by_name]
    )
    assert {row["case"] for row in sinbasis.evaluate(copied_run, data=data, samples=1)["cases"]} == {"new"}
