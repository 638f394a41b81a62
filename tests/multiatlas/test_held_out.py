"""Scoring and training of the corrector on partly labelled atlases, and on images with fill."""

from dataclasses import replace

import numpy as np
import pytest

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap, Scan
from fusion_engine.core.probabilities import Probabilities
from fusion_engine.fusion.problem import FusionProblem
from fusion_engine.jobs.synthetic_data import generate_heart
from fusion_engine.multiatlas.corrector.canonical_pose import CanonicalPose
from fusion_engine.multiatlas.corrector.held_out import HeldOutFrame
from fusion_engine.multiatlas.corrector.model import Corrector, FusedFrame
from fusion_engine.multiatlas.corrector.training import train_corrector
from fusion_engine.multiatlas.library import Library
from fusion_engine.multiatlas.quality import compute_label_expected_dice, compute_mean_dice
from fusion_engine.multiatlas.training import train_library
from fusion_engine.network.patches import count_input_channels
from fusion_engine.network.unet import UNet, UNetLayout

GRID, BOX = Grid.from_spacing((9, 24, 24), (8, 1.5, 1.5)), (slice(0, 9), slice(0, 24), slice(0, 24))
POSE, Z = CanonicalPose(np.eye(3)[None], is_slicewise=True), np.indices(GRID.shape)[0]
TRUTH = np.zeros(GRID.shape, np.uint8)
TRUTH[:8, 4:16, 4:10], TRUTH[:8, 4:16, 10:16], TRUTH[8, 8, 6] = 1, 2, 1


def make_frame(predicted, mask=None, annotated_values=None, subject=0, **problem_fields):
    """Hold out an atlas whose complete labels are `TRUTH`, and whose fusion is `predicted`."""
    image = np.random.default_rng(subject).normal(TRUTH, 0.1).astype(np.float32)
    labels = LabelMap(TRUTH * np.isin(TRUTH, annotated_values or (1, 2)), np.arange(3), GRID)
    atlas = Scan("atlas", (Image(image, GRID),), labels, mask=mask, annotated_values=annotated_values)
    probabilities = Probabilities.from_dense(np.equal.outer(range(3), predicted).astype(np.float32))
    fused = FusedFrame(image[None], None, probabilities, 3, GRID, {0: np.eye(4)})
    problem = FusionProblem(image[None], image[None, None], predicted[None], 3, GRID.spacing, **problem_fields)
    return HeldOutFrame.from_atlas(subject, fused, atlas, BOX, problem)


def test_dice_ignores_unknown_voxels_and_unannotated_labels():
    predicted = TRUTH.copy()
    predicted[1::2], predicted[:, 20:] = 1, 2
    dice = make_frame(predicted, Z % 2 == 0, (1,)).compute_dice(predicted)
    np.testing.assert_array_equal(dice, [1, np.nan])


def test_expected_dice_covers_same_voxels_and_labels_as_dice():
    scores = np.equal.outer(range(3), TRUTH).astype(np.float32)
    scores[:, 1::2] += 0.5
    scores[2][TRUTH == 0] += 0.5
    restricted = make_frame(TRUTH, Z % 2 == 0, (1,)).restrict_probabilities(Probabilities.from_dense(scores))
    assert compute_mean_dice(compute_label_expected_dice(restricted, 3)) == pytest.approx(1)


def test_label_that_mask_barely_touches_is_not_scored():
    mask = np.indices(GRID.shape)[2] <= 10
    np.testing.assert_array_equal(make_frame(TRUTH, mask).compute_dice(TRUTH), [1, np.nan])


def test_label_or_slab_unknown_to_other_atlases_is_not_scored():
    predicted = TRUTH * (TRUTH == 1)
    frame = make_frame(predicted, annotated=np.array([[True, True, False]]))
    np.testing.assert_array_equal(frame.compute_dice(predicted), [1, np.nan])
    assert not make_frame(TRUTH * (Z < 4), Z >= 4, known=(Z < 4)[None]).has_foreground


def test_no_corrector_is_trained_if_no_frame_scores_some_label():
    predicted = TRUTH.copy()
    predicted[2:4, 20:, 20:] = 1
    frames = [make_frame(predicted, annotated_values=(1,), subject=subject) for subject in range(2)]
    assert train_corrector(frames, POSE, 0)[0] is None


def test_island_removal_is_learned_from_alternate_slices_and_single_labels():
    predicted = TRUTH.copy()
    predicted[2:4, 20:, 20:] = 1
    frames = [make_frame(predicted, Z % 2 == 0, (1 + subject % 2,), subject) for subject in range(4)]
    corrector, results, _ = train_corrector(frames, POSE, 0)
    assert corrector.single_component_labels == (1, 2) and np.array_equal(results[0].label_indices, TRUTH)


def test_invalid_voxels_do_not_set_intensity_range():
    fused, valid = make_frame(TRUTH).fused, Z < 6
    frames = (replace(fused, images=np.where(valid, fused.images, value), valid=valid) for value in (-3024, 4000))
    first, second = (Corrector(POSE, (8, 1.5, 1.5)).build_example(frame).images[0][valid] for frame in frames)
    assert np.array_equal(first, second)


def make_partial_heart(seed, annotated_values):
    scan = generate_heart(seed)
    mask = np.indices(scan.grid.shape)[0] % 2 == 0
    indices = scan.labels.indices * (mask & np.isin(scan.labels.indices, annotated_values))
    return replace(scan, labels=replace(scan.labels, indices=indices), mask=mask, annotated_values=annotated_values)


def test_library_of_partial_atlases_reports_dice_of_known_labels():
    atlases = [make_partial_heart(seed, values) for seed, values in enumerate([(1, 2), (2, 3), (1, 3)])]
    _, report = train_library(Library.from_atlases(atlases, {}), atlases, range(3), 0)
    assert len(report["label_dice"]) == 3 and report["expected_dice"] > 0.85


def test_library_without_shared_labels_is_not_trained(caplog):
    atlases = [make_partial_heart(seed, values) for seed, values in enumerate([(1, 2), (3,)])]
    library = Library.from_atlases(atlases, {})
    assert train_library(library, atlases, range(2), 0) == (library, {})
    assert "no two subjects annotate" in caplog.text


def test_prediction_with_mirror_image_is_symmetric():
    network = UNet.create_untrained(
        UNetLayout.get_default(True), count_input_channels(1, 3, True), 3, np.random.default_rng(0)
    )
    pose = CanonicalPose(np.eye(3)[None, ::-1], is_slicewise=True)
    corrector = Corrector(pose, (8, 1.5, 1.5), (network,), opposite_indices=(0, 2, 1))
    example = corrector.build_example(make_frame(TRUTH).fused)
    flipped = replace(
        example, images=example.images[..., ::-1].copy(), prior=example.prior[[0, 2, 1], ..., ::-1].copy()
    )
    actual, expected = corrector.apply_networks(flipped), corrector.apply_networks(example)[[0, 2, 1], ..., ::-1]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
