"""Synthetic scans, datasets and models for the segmentation tests."""

import json

import nibabel
import numpy as np
import SimpleITK

from sinbasis import tasks
from sinbasis.config import Config
from sinbasis.tasks.segmentation.model import Layout, Segmenter
from sinbasis.utils.atomic_io import read_json

LABELS = {0: "background", 2: "=bright", 255: "dark"}
SPACING = 1.0, 1.0, 2.0


def make_phantom(seed, size=(16, 16, 8), spacing=SPACING):
    """Return an image with two modalities in arbitrary units, and its mask: a bright and a dark sphere."""
    rng = np.random.default_rng(seed)
    positions = np.moveaxis(np.indices(size), 0, -1) * spacing
    mask = np.zeros(size, np.uint8)
    for label, center in ((2, 4.5), (255, 10.5)):
        mask[np.linalg.norm(positions - center - rng.uniform(-1, 1, 3), axis=-1) < 4] = label
    image = np.stack([mask == 2, -1.0 * (mask == 255)], -1) + rng.normal(0, 0.1, (*size, 2))
    return (image * 10.0 ** rng.integers(7) + 50).astype("f4"), mask


def write_nifti(path, values, spacing=SPACING):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values, np.diag([*spacing, 1])), path)


def write_dataset(root, nnunet_layout=False, case_count=10):
    """Write phantoms in the Decathlon's or nnU-Net's layout, and return `root`."""
    entries = [
        {"image": f"./imagesTr/c{index}.nii.gz", "label": f"./labelsTr/c{index}.nii.gz"}
        for index in range(case_count)
    ]
    for index, entry in enumerate(entries):
        image, mask = make_phantom(index)
        write_nifti(root / entry["label"], mask.astype("f4") if index % 2 else mask)
        if nnunet_layout:
            for channel in range(2):
                write_nifti(root / f"imagesTr/c{index}_000{channel}.nii.gz", image[..., channel])
        else:
            write_nifti(root / entry["image"], image)
    modalities = {"0": "T1", "1": "T2"}
    description = {"labels": LABELS, "modality": modalities, "training": entries}
    if nnunet_layout:
        description = {"labels": {name: label for label, name in LABELS.items()}, "channel_names": modalities}
    root.mkdir(exist_ok=True)
    (root / "dataset.json").write_text(json.dumps(description))
    return root


def create_task(data, **options):
    return tasks.load_task(
        Config.from_options({"model": "sonicnet", "data": data, "out": "unused", **options})
    )


def build_segmenter(name, spacing=SPACING, size=(16, 16, 8), deep_supervision=False):
    layout = vars(Layout.fit([size], [spacing], patch_size=None, level_count=None))
    run_config = {"model": name, "layout": layout, "labels": {0: "", 1: ""}, "modalities": [""], "width": 4}
    return Segmenter(run_config | {"deep_supervision": deep_supervision, "boundary": "circular"})


def compute_min_dice(predicted_mask, true_mask):
    pairs = [(predicted_mask == label, true_mask == label) for label in (2, 255)]
    return min(2 * (predicted & true).sum() / (predicted.sum() + true.sum()) for predicted, true in pairs)


def write_scan(path, values, affine=None):
    """Write `values`, `(x, y, z[, channels])`, with a RAS `affine`, in the format that `path` names."""
    affine = np.diag([*SPACING, 1]) if affine is None else affine
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() in (".nii", ".gz", ".hdr"):
        nibabel.save(nibabel.Nifti1Image(values, affine), path)
        return path
    image = SimpleITK.GetImageFromArray(values.swapaxes(0, 2), isVector=values.ndim == 4)
    lps_affine = affine[:3] * [[-1], [-1], [1]]
    spacing = np.linalg.norm(lps_affine[:, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps_affine[:, :3] / spacing).ravel().tolist())
    image.SetOrigin(lps_affine[:, 3].tolist())
    lowercase_path = path.with_suffix(path.suffix.lower())
    SimpleITK.WriteImage(image, str(lowercase_path), useCompression=True)
    return lowercase_path.rename(path)


def edit_description(root, **changes):
    """Replace top-level keys of the dataset.json in `root`."""
    (root / "dataset.json").write_text(json.dumps(read_json(root / "dataset.json") | changes))
