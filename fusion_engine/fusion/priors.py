"""Priors that reweight fused votes: a weight on the background, and each label's range of intensities."""

from dataclasses import replace

import numpy as np

from fusion_engine.core.probabilities import Probabilities
from fusion_engine.fusion.consensus import assign_argmax
from fusion_engine.fusion.problem import FusionProblem
from fusion_engine.imaging.smoothing import smooth_gaussian

_BIN_COUNT, _BIN_SIGMAS = 32, (0, 0, 1)
_MAX_SAMPLES = 50_000  # voxels per atlas
_RANGE_PERCENTILES = (0.1, 99.9)
_MIN_LIKELIHOOD_RATIO = 0.25  # to the background's: above it a label is not penalised. 0.15 to 0.5 score alike on CT
_MIN_FACTOR = 1e-3  # keeps the sum of a voxel's votes positive


def apply_priors(
    probabilities: Probabilities, problem: FusionProblem, background_weight: float, intensity_prior: bool
) -> Probabilities:
    """Return `probabilities` with reweighted votes, and the labels that these predict."""
    votes, predicted = probabilities.votes, probabilities.label_indices.copy()
    if len(votes.voxels) == 0:
        return probabilities
    weighted = np.where(votes.labels == 0, np.float32(background_weight), np.float32(1)) * votes.probabilities
    if intensity_prior:
        edges, factors = _estimate_intensity_factors(problem)
        weighted *= factors[votes.labels, np.searchsorted(edges, problem.target[0].take(votes.voxels))]
    weighted /= np.bincount(votes.voxels, weighted)[votes.voxels]
    votes = votes._replace(probabilities=weighted)
    assign_argmax(votes, predicted)
    return replace(probabilities, label_indices=predicted, votes=votes)


def _estimate_intensity_factors(problem: FusionProblem) -> tuple[np.ndarray, np.ndarray]:
    """Return the inner bin edges, and a (label, bin) factor that is below 1 where the atlases rarely have the label.

    Joint fusion compares normalised patches, so it would label air as a gland of the same texture.
    """
    voxels = np.flatnonzero(problem.labels.any(axis=0))
    voxels = voxels[:: len(voxels) // _MAX_SAMPLES + 1]
    labels = np.concatenate([labels.take(voxels) for labels in problem.labels]).astype(np.intp)
    intensities = np.concatenate([image[0].take(voxels) for image in problem.atlases])
    low, high = np.percentile(intensities, _RANGE_PERCENTILES)
    edges = np.linspace(low, high, _BIN_COUNT + 1)[1:-1]
    counts = np.bincount(labels * _BIN_COUNT + np.searchsorted(edges, intensities), None, problem.n_labels * _BIN_COUNT)
    densities = smooth_gaussian(counts.reshape(1, -1, _BIN_COUNT), _BIN_SIGMAS)[0]
    densities /= np.maximum(densities.sum(axis=1, keepdims=True), 1)
    threshold = _MIN_LIKELIHOOD_RATIO * densities[0]
    return edges, np.maximum(
        np.divide(densities, threshold, np.ones_like(densities), where=densities < threshold), _MIN_FACTOR
    )
