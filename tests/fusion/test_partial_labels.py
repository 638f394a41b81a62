"""The steps that all methods share for partly labelled atlases. `test_contract.py` tests each method."""

from dataclasses import replace

import numpy as np
import pytest

from fusion_engine.fusion.graph_cut import apply_graph_cut
from fusion_engine.fusion.methods import fuse_labels
from fusion_engine.fusion.partial.interpolation import interpolate_labels
from fusion_engine.fusion.problem import FusionProblem
from fusion_engine.fusion.settings import FusionSettings
from fusion_engine.multiatlas.quality import compute_label_expected_dice, compute_mean_dice
from tests.oracles import partial_labels as oracle
from tests.oracles.phantoms import ISOTROPIC, THICK, make_phantom, to_dense

MAJORITY = FusionSettings("mv")


def make_problem(labels, known=None, annotated=None, spacing=ISOTROPIC):
    labels = np.array(labels, np.uint8)
    images = np.zeros((len(labels), 1, *labels.shape[1:]), np.float32)
    return FusionProblem(images[0], images, labels, 3, spacing, None, known, annotated)


def compute_majority_oracle(problem):
    observations = oracle.list_observations(problem)
    is_voted = (observations & (observations.sum(axis=-1, keepdims=True) == 1)).any(axis=0)
    is_voted[..., 0] = True
    return oracle.resolve_votes(observations & is_voted, np.ones(problem.labels.shape))


@pytest.mark.parametrize("pattern", ["alternate slices", "label mostly absent", "one label each", "slices and labels"])
def test_majority_vote_matches_em_oracle(pattern):
    problem = oracle.hide_labels(make_phantom((2, 12, 12), THICK, atlases=10)[0], pattern)
    actual, expected = to_dense(fuse_labels(problem, MAJORITY), 4), compute_majority_oracle(problem)
    # Where no atlas observes the background alone, the iteration stops before it converges.
    tolerance = 0.06 if pattern in ("one label each", "slices and labels") else 1e-3
    assert abs(actual - expected).max() < tolerance and abs(actual - expected).mean() < 2e-3


def test_staple_matches_oracle():
    problem = oracle.hide_labels(make_phantom((2, 20, 20), THICK, atlases=10)[0], "slices and labels")
    majority = to_dense(fuse_labels(problem, MAJORITY), 4).reshape(-1, 4)
    result = fuse_labels(problem, FusionSettings("staple"))
    voxels = np.unique(result.votes.voxels)
    errors = abs(to_dense(result, 4).reshape(-1, 4) - oracle.fuse_staple(problem, majority))[voxels]
    assert errors.max() < 0.015  # the majority vote has a weight of 0.01


def test_atlas_without_label_does_not_change_its_probability():
    labels = np.reshape([2, 2, 2, 0, 0, 0, 0, 0, 0, 0], (10, 1, 1, 1))
    annotated = np.ones((10, 3), bool)
    annotated[4:, 2] = False
    result = fuse_labels(make_problem(labels, annotated=annotated), MAJORITY)
    assert to_dense(result, 3).ravel() == pytest.approx([0.25, 0, 0.75])


def test_compatible_atlases_need_no_votes():
    problem, truth = make_phantom((2, 12, 12), THICK, atlases=10)
    problem.labels[:] = truth
    result = fuse_labels(oracle.hide_labels(problem, "slices and labels"), MAJORITY)
    assert np.array_equal(result.label_indices, truth) and len(result.votes.voxels) == 0


def test_label_that_no_atlas_annotates_is_not_predicted():
    result = fuse_labels(make_problem([[[[0, 1, 2]]]] * 2, annotated=np.array([[True, True, False]] * 2)), MAJORITY)
    assert result.label_indices.tolist() == [[[0, 1, 0]]]


def test_interpolation_matches_oracle():
    _, labels = make_phantom((9, 30, 40), ISOTROPIC, atlases=1, n_labels=12)
    known = np.random.default_rng(0).random(labels.shape) < 0.3
    scores = oracle.interpolate_labels(labels, known)
    actual = interpolate_labels(labels * known, known, ~known)
    np.testing.assert_allclose(np.take_along_axis(scores, actual[None], 0)[0], scores.max(axis=0), rtol=1e-5)


@pytest.mark.parametrize("spacing", [THICK, ISOTROPIC])
@pytest.mark.parametrize("step", [2, 5, 20])
def test_gaps_common_to_all_atlases_are_interpolated(spacing, step, caplog):
    truth = np.zeros((21, 16, 16), np.uint8)
    truth[:, 2:14, :8], truth[:, 2:14, 8:] = 1, 2
    known = np.zeros((2, *truth.shape), bool)
    known[:, ::step] = True
    result = fuse_labels(make_problem(truth * known, known, spacing=spacing), MAJORITY)
    assert (result.label_indices == truth).all() and not caplog.messages


def test_label_is_interpolated_where_only_atlases_without_it_are_known():
    truth = np.tile(np.repeat([1, 0, 2], 5), (5, 4, 1))
    known = np.ones((2, *truth.shape), bool)
    known[1, 1::2] = False
    annotated = np.array([[True, True, False], [True, False, True]])
    result = fuse_labels(make_problem([truth == 1, 2 * (truth == 2)] * known, known, annotated, THICK), MAJORITY)
    assert np.array_equal(result.label_indices, truth)


@pytest.mark.parametrize(("spacing", "slice_count"), [(THICK, 5), (ISOTROPIC, 7)])
def test_extrapolation_is_limited_and_reported(spacing, slice_count):
    known = np.zeros((2, 12, 6, 6), bool)
    known[:, :4] = True
    result = fuse_labels(make_problem(known, known, spacing=spacing), MAJORITY)
    assert result.label_indices[:slice_count].all() and not result.label_indices[slice_count:].any()
    assert result.is_truncated


def test_graph_cut_and_expected_dice_do_not_count_unknown_as_background():
    problem, truth = make_phantom((4, 40, 40), THICK, atlases=10)
    partial = oracle.hide_labels(problem, "slices and labels")
    scores = []
    for case in (problem, partial, replace(partial, known=None, annotated=None)):
        result = fuse_labels(case, FusionSettings("pb"))
        [smoothed] = apply_graph_cut([result], [case.target], THICK, 0.25, 0)
        scores.append(((smoothed == truth).mean(), compute_mean_dice(compute_label_expected_dice(result, 4))))
    complete_scores, partial_scores, background_scores = np.array(scores)
    assert (abs(partial_scores - complete_scores) < 0.06).all() and (background_scores < complete_scores - 0.15).all()
