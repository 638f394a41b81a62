from dataclasses import replace

import numpy as np

from fusion_engine.fusion.methods import fuse_labels
from fusion_engine.fusion.settings import FusionSettings
from tests.oracles.phantoms import THICK, find_non_consensus, make_phantom, to_dense


def test_background_weight_scales_and_renormalises_probabilities():
    problem, _ = make_phantom((3, 30, 30), THICK)
    plain, weighted = (fuse_labels(problem, FusionSettings(background_weight=weight)) for weight in (None, 0.3))
    expected = to_dense(plain, 4) * [0.3, 1, 1, 1]
    np.testing.assert_allclose(to_dense(weighted, 4), expected / expected.sum(axis=-1, keepdims=True), atol=1e-6)
    assert np.array_equal(weighted.label_indices, expected.argmax(axis=-1))
    assert np.count_nonzero(weighted.label_indices) > np.count_nonzero(plain.label_indices)


def test_priors_do_not_change_other_methods():
    problem, _ = make_phantom((3, 30, 30), THICK)
    settings = FusionSettings("mv", background_weight=0.1, intensity_prior=True)
    assert np.array_equal(*(fuse_labels(problem, s).label_indices for s in (settings, FusionSettings("mv"))))


def test_intensity_prior_removes_label_from_voxels_of_background_intensity():
    problem, truth = make_phantom((3, 30, 30), THICK, n_labels=2)
    background = np.median(problem.target[0][truth == 0])
    blank = np.random.default_rng(0).normal(background, 6, problem.target.shape).astype(np.float32)
    problem, disputed = replace(problem, target=blank), find_non_consensus(problem)
    plain, penalised = (fuse_labels(problem, FusionSettings(intensity_prior=flag)) for flag in (False, True))
    assert penalised.label_indices[disputed].mean() < 0.05 and plain.label_indices[disputed].mean() > 0.3
