"""The corrector for many labels."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap, Scan
from fusion_engine.core.probabilities import Probabilities
from fusion_engine.imaging.overlap import compute_label_dice
from fusion_engine.multiatlas.corrector.candidates import find_candidates
from fusion_engine.multiatlas.corrector.reranker import Reranker
from fusion_engine.multiatlas.library import segment_target
from fusion_engine.multiatlas.library_file import read_library, write_library
from fusion_engine.multiatlas.preparation import prepare_library
from fusion_engine.multiatlas.stored_library import StoredLibrary
from tests.support.cohorts import FAST_OPTIONS

GRID, LABEL_COUNT = Grid.from_spacing((24, 32, 32)), 19


def generate_parcellation(seed):
    """Generate a block of 18 cells with their own intensities, whose boundaries differ between seeds."""
    rng, centers = np.random.default_rng(seed), np.indices((2, 3, 3)).reshape(3, -1).T * 8 + (8, 8, 8)
    is_far = np.ones(GRID.shape, bool)
    is_far[*(centers + rng.integers(-1, 2, centers.shape)).T] = False
    distances, nearest = ndimage.distance_transform_edt(is_far, return_indices=True)
    cells = np.abs(np.moveaxis(nearest, 0, -1)[..., None, :] - centers).max(axis=-1).argmin(axis=-1)
    labels = ((cells + 1) * (distances < 6)).astype(np.uint8)
    voxels = (labels > 0) * (2 + labels * 7 % 18 / 6) + rng.normal(0, 0.05, GRID.shape)
    return Scan(f"cells{seed}", (Image(voxels.astype(np.float32), GRID),), LabelMap.from_values(labels, GRID))


def make_soft_labels(labels):
    one_hot = np.equal.outer(range(LABEL_COUNT), labels).astype(np.float32)
    return Probabilities.from_dense(ndimage.gaussian_filter(one_hot, 0.6, axes=(1, 2, 3)))


def test_library_of_many_labels_improves_on_fusion_after_saving(tmp_path):
    untrained = StoredLibrary.from_atlases(list(map(generate_parcellation, range(3))), FAST_OPTIONS)
    write_library(tmp_path / "library", prepare_library(untrained, step_count=60))
    target, library = generate_parcellation(9), read_library(tmp_path / "library").build_library()
    frames = [replace(target, labels=None)]
    corrected, fused = (
        compute_label_dice(labels.get_labels(), target.labels.indices, LABEL_COUNT)[1:].mean()
        for labels in (
            segment_target(each, frames, library.align_target(frames))
            for each in (library, replace(library, corrector=None))
        )
    )
    assert corrected > fused + 0.03


def test_correction_keeps_masked_voxels_and_sums_to_one():
    scan, mask = generate_parcellation(0), np.indices(GRID.shape)[0] < 12
    fused = make_soft_labels(scan.labels.indices)
    candidates = find_candidates(scan.image.voxels[None], fused, GRID.spacing, mask)
    corrected = Reranker.create_untrained(1, np.random.default_rng(0)).correct_probabilities(fused, candidates)
    before, after = (np.stack(list(map(each.to_label_probability, range(LABEL_COUNT)))) for each in (fused, corrected))
    assert np.array_equal(before[:, ~mask], after[:, ~mask]) and not np.allclose(before, after)
    assert np.allclose(after.sum(axis=0), 1, atol=1e-5)
    assert np.array_equal(after.argmax(axis=0), corrected.label_indices)
    expected = before.reshape(LABEL_COUNT, -1)[candidates.labels[:, :2], candidates.voxels[:, None]]
    assert np.allclose(candidates.features[:, :2, 0], expected, atol=1e-3)


def test_gradients_match_finite_differences():
    scan, rng = generate_parcellation(0), np.random.default_rng(0)
    candidates = find_candidates(scan.image.voxels[None], make_soft_labels(scan.labels.indices), GRID.spacing, None)
    candidates = candidates.select_rows(slice(None, None, 100))
    parameters = [array.astype(float) for array in Reranker.create_untrained(1, rng).parameters]
    for index, gradient in enumerate(Reranker(parameters).compute_gradients(candidates, candidates.labels[:, 1])):
        step, losses = 1e-7 * rng.normal(size=gradient.shape), []
        for sign in (1, -1):
            moved = Reranker([array + sign * step if i == index else array for i, array in enumerate(parameters)])
            losses.append(-np.log(moved.compute_activations(candidates)[-1][:, 1]).mean())
        assert (losses[0] - losses[1]) / 2 == pytest.approx((gradient * step).sum(), rel=1e-3)
