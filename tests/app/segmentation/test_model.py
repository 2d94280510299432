"""Metrics, layouts, patches and sliding-window inference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sinbasis import InputError, runs
from sinbasis.tasks.segmentation import metrics, patches
from sinbasis.tasks.segmentation.cases import Case
from sinbasis.tasks.segmentation.model import Layout

from .phantoms import SPACING, build_segmenter, create_task, write_dataset


def test_case_metrics_anisotropic_spacing_gives_dice_and_hd95_in_millimeters():
    true_mask, predicted_mask = np.zeros((2, 9, 9, 9), np.uint8)
    true_mask[2:6, 2:6, 2:6], predicted_mask[2:6, 2:6, 3:7] = 1, 1
    true_mask[8, 8, 8], predicted_mask[0, 0, 0] = 2, 3
    case = Case("a", None, true_mask, (1.0, 2.0, 2.0))
    rows = list(metrics.compute_case_metrics(case, predicted_mask, [0, 1, 2, 4], with_hd95=True))
    assert [(row["label"], row["dice"], row["hd95"]) for row in rows] == [
        (1, 0.75, 2),
        (2, 0, 27),
        (4, 0, 27),
    ]
    assert metrics.summarize_metrics(rows, dict.fromkeys([0, 1, 2, 4]))["dice"] == 0.25


@settings(max_examples=25)
@given(size=st.tuples(*[st.integers(1, 40)] * 3), spacing=st.tuples(*[st.sampled_from([0.5, 1.0, 5.0])] * 3))
def test_segment_any_size_and_spacing_covers_every_voxel(size, spacing):
    model, received_spacings = build_segmenter("sonicnet"), []

    def threshold_at_zero(x, relative_spacing):
        received_spacings.append(relative_spacing.tolist())
        return torch.cat([-x, x], 1)

    model.network.forward = threshold_at_zero
    image = np.random.default_rng(0).normal(size=(1, *size)).astype("f4")
    assert np.array_equal(model.segment(image, spacing), image[0] > 0)
    assert received_spacings[0] == pytest.approx(np.divide(spacing, SPACING))


def test_segment_with_unet_resamples_to_training_spacing():
    model, image = build_segmenter("unet"), np.ones((1, 40, 32, 16), "f4")
    image[:, 22:] = -1
    model.network.forward = lambda x: torch.cat([-x, x], 1) if x.shape[2:] == (16, 16, 8) else None
    assert np.array_equal(model.segment(image, (0.5, 0.5, 1)), image[0] > 0)


@pytest.mark.parametrize("name", ["sonicnet", "sonicnet-hybrid", "unet"])
@pytest.mark.parametrize("size", [(16, 16, 8), (20, 24, 1), (20, 12)], ids=str)
def test_segmenter_with_deep_supervision_gives_every_parameter_a_gradient(name, size):
    model = build_segmenter(name, SPACING[: len(size)], size, deep_supervision=True)
    x = torch.randn(2, 1, *model.layout.patch)
    model.compute_losses(x, x[:, 0] > 0, torch.ones(len(size))).mean().backward()
    assert all(
        parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters()
    )


def test_layout_large_anisotropic_scan_pools_thick_axis_late_and_limits_patch():
    layout = Layout.fit([(512, 512, 40)], [(0.5, 0.5, 3)], patch_size=None, level_count=None)
    assert layout.strides[:3] == [[2, 2, 1], [2, 2, 1], [2, 2, 2]]
    assert np.prod(layout.patch) < 1.5 * 128**3


def test_patches_with_augmentation_align_with_masks_and_are_reproducible(tmp_path):
    task = create_task(write_dataset(tmp_path), size=8)
    model = runs.build_model(task.resolve_settings())
    dataset = patches.PatchDataset(task.splits["train"], model, seed=0, augment=True)
    batches = [dataset.__getitems__([draw_index, draw_index + 1]) for draw_index in range(0, 60, 2)]
    assert len({tuple(spacing.tolist()) for *_, spacing in batches}) > 2
    bright_voxels = torch.cat([images[:, 0][masks == 1] for images, masks, _ in batches])
    assert (bright_voxels > 1).float().mean() > 0.95
    torch.testing.assert_close(dataset.__getitems__([10, 11]), batches[5], rtol=0, atol=0)


def test_summarize_metrics_false_positives_in_healthy_cases_score_zero():
    lesion, healthy = np.ones((2, 3, 6), np.uint8), np.zeros((2, 3, 6), np.uint8)
    pairs = [(lesion, lesion), (healthy, healthy)] + [(healthy, lesion)] * 9
    rows = [
        row
        for true_mask, predicted_mask in pairs
        for row in metrics.compute_case_metrics(
            Case("a", None, true_mask, (1, 1, 1)), predicted_mask, [0, 1], True
        )
    ]
    summary = metrics.summarize_metrics(rows, {0: "background", 1: "lesion"})
    assert (len(rows), summary["dice"], summary["hd95"]) == (10, pytest.approx(0.1), pytest.approx(6.3))


@pytest.mark.parametrize("name", ["sonicnet", "unet"])
@pytest.mark.parametrize("factors", [(1000,) * 3, (1e-3,) * 3, (10,) * 3, (1, 1, 1000)], ids=str)
def test_check_grid_implausible_spacing_raises_and_thick_slices_pass(name, factors):
    model = build_segmenter(name)
    model.check_grid("a", (16, 16, 8), np.multiply(SPACING, (1, 1, 20)))
    with pytest.raises(InputError, match=r"a has a spacing of .* median is 1×1×2 mm"):
        model.check_grid("a", (16, 16, 8), np.multiply(SPACING, factors))


def test_check_grid_oversized_resampled_grid_raises_with_sizes():
    with pytest.raises(InputError, match="512×512×100 voxels of 4×4×8 mm, which is 2048×2048×400 voxels"):
        build_segmenter("unet").check_grid("a", (512, 512, 100), (4, 4, 8))
