"""The re-ranker's input: the likeliest labels of each voxel near a boundary, with features that suit any label.

Each label is processed in its own bounding box, so time and memory grow with the boundaries, not with the labels.
Stored re-rankers were trained with these features and constants.
"""

from typing import NamedTuple

import numpy as np

from fusion_engine.core.bounding_box import expand_bounds
from fusion_engine.core.probabilities import Probabilities
from fusion_engine.imaging.intensity import estimate_robust_range
from fusion_engine.imaging.overlap import count_voxels
from fusion_engine.imaging.smoothing import smooth_gaussian
from fusion_engine.runtime.pool import map_parallel

CANDIDATE_COUNT = 3  # per voxel; a fourth is rarely the true label
_MIN_SCORE = 0.02  # of a candidate: the mean of its probability and its smoothed probability
_NEAR_SIGMA, _FAR_SIGMA, _MARGIN = 1.0, 2.5, 4  # in voxels of the finest axis
_PROFILE_OFFSETS = (-2.5, -1.2, 1.2, 2.5)  # likewise, along the normal of a label's boundary
_INTENSITY_LIMITS = -2, 3  # bound the outliers once the intensity range is scaled to ±1
_EPSILON = 1e-3  # keeps logarithms and quotients finite


class Candidates(NamedTuple):
    """Some voxels' candidate labels, in descending order of score."""

    voxels: np.ndarray  # flat indices
    labels: np.ndarray  # (voxel, candidate) label indices; -1 where a voxel has fewer candidates
    features: np.ndarray  # float16 (voxel, candidate, feature); the first is the fusion's probability
    voxel_features: np.ndarray  # float16 (voxel, feature)

    def select_rows(self, rows: np.ndarray | slice) -> "Candidates":
        return Candidates(*(array[rows] for array in self))


def count_features(modality_count: int) -> tuple[int, int]:
    """Return the number of features per candidate, and per voxel."""
    return 6 + (2 + len(_PROFILE_OFFSETS)) * modality_count, 3 * modality_count


def find_candidates(
    images: np.ndarray, probabilities: Probabilities, spacing: tuple[float, ...], mask: np.ndarray | None
) -> Candidates:
    """Return the candidates of the voxels inside `mask` that have at least two. `images` is (modality, z, y, x)."""
    shape, foreground = images.shape[1:], probabilities.label_indices > 0
    steps = min(spacing) / np.array(spacing) * np.greater(shape, 1)
    images = np.stack([_normalize_image(image, foreground) for image in images])
    entries = map_parallel(
        lambda label: _describe_label(*label, images, steps), list(_list_label_entries(probabilities).items())
    )
    voxels, labels, features = map(np.concatenate, zip(*entries))
    scores = features[:, 0].astype(np.float32) + features[:, 1]
    order = np.argsort(4 * voxels.astype(float) - scores, kind="stable")  # by voxel, then by descending score
    starts = np.flatnonzero(np.diff(voxels[order], prepend=-1))
    counts, voxels = np.diff(starts, append=len(order)), voxels[order[starts]]
    is_selected = (counts > 1) & (True if mask is None else mask.take(voxels))
    starts, counts, voxels = starts[is_selected, None], counts[is_selected, None], voxels[is_selected]
    ranks = np.arange(CANDIDATE_COUNT)
    rows = order[starts + np.minimum(ranks, counts - 1)]
    scales = [images, *(smooth_gaussian(images, sigma * steps) for sigma in (_NEAR_SIGMA, _FAR_SIGMA))]
    voxel_features = np.stack([image.take(voxels) for scale in scales for image in scale], axis=1, dtype=np.float16)
    return Candidates(voxels, np.where(ranks < counts, labels[rows], -1), features.take(rows, axis=0), voxel_features)


def _normalize_image(image: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    low, high = estimate_robust_range(image[foreground] if foreground.any() else image)
    return np.clip((image - low) * (2 / (high - low)) - 1, *_INTENSITY_LIMITS)


def _list_label_entries(probabilities: Probabilities) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Return, by label index, the flat indices of the voxels at which it has a probability, and that probability.

    A label that is predicted nowhere is omitted: the subject probably lacks it.
    """
    predicted, votes = probabilities.label_indices.reshape(-1), probabilities.votes
    is_certain = np.ones(len(predicted), bool)
    is_certain[votes.voxels] = False
    certain = np.flatnonzero(is_certain).astype(np.uint32)
    labels, voxels = np.append(votes.labels, predicted[certain]), np.append(votes.voxels, certain)
    weights = np.append(votes.probabilities, np.ones(len(certain), np.float32))
    groups = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
    sizes = count_voxels(probabilities.label_indices, len(groups))
    return {label: (voxels[group], weights[group]) for label, group in enumerate(groups) if sizes[label]}


def _describe_label(
    label: int, entries: tuple[np.ndarray, np.ndarray], images: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the voxels at which `label` is a candidate but not the only one, the label, and its features."""
    (voxels, weights), shape = entries, images.shape[1:]
    points = np.array(np.unravel_index(voxels, shape))
    box = expand_bounds(np.column_stack([points.min(axis=1), points.max(axis=1)]), _MARGIN, shape)
    images, corner = np.ascontiguousarray(images[:, *box]), np.array([[axis.start] for axis in box])
    probability = np.zeros(images.shape[1:], np.float32)
    probability[*(points - corner)] = weights
    near, far = (smooth_gaussian(probability, sigma * steps) for sigma in (_NEAR_SIGMA, _FAR_SIGMA))
    selected = np.flatnonzero(np.abs(probability + near - 1) < 1 - 2 * _MIN_SCORE)
    points = np.array(np.unravel_index(selected, probability.shape), np.int32)

    def read_at_offsets(volume: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        shifted = points + np.rint(offsets).astype(np.int32)
        return volume.take(np.ravel_multi_index(tuple(shifted), volume.shape, mode="clip"))

    gradient = np.array([read_at_offsets(near, axis) - read_at_offsets(near, -axis) for axis in np.eye(3)[..., None]])
    gradient *= steps[:, None]
    slope = np.linalg.norm(gradient, axis=0)
    normal = gradient * steps[:, None].astype(np.float32) / (slope + _EPSILON)
    own, local_weight = probability.take(selected), far.take(selected)
    features = [
        own,
        near.take(selected),
        local_weight,
        np.log(own + _EPSILON) / 4,
        slope,
        np.full_like(own, label == 0),
    ]
    for image in images:
        weighted, intensity = probability * image, image.take(selected)
        local_mean = smooth_gaussian(weighted, _FAR_SIGMA * steps).take(selected) / (local_weight + _EPSILON)
        features += [2 * (intensity - mean) for mean in (local_mean, weighted.sum() / probability.sum())]
        features += [2 * (read_at_offsets(image, offset * normal) - intensity) for offset in _PROFILE_OFFSETS]
    flat_indices = np.ravel_multi_index(tuple(points + corner), shape)
    return flat_indices, np.full(len(selected), label, np.int32), np.stack(features, axis=1, dtype=np.float16)
