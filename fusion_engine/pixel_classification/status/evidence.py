"""The two kinds of evidence on an image: statistics of the learned features, and of the prediction."""

from typing import NamedTuple, Self

import numpy as np

from fusion_engine.boosting.prediction.slab import Slab

WINDOW_SIDE = 160  # in working pixels: the features are computed on one window, which bounds the time
MIN_WINDOW_SIDE = 16  # statistics of a smaller image are mostly noise
UNPREDICTED = -1  # the label index outside the mask

_DEVIATION_OFFSET = 0.2  # added before the logarithm, in units of a feature's deviation in training
_MAX_CONFIDENCE = 255
_RARE_FRACTION = 1 / 3  # of its training frequency, below which a label counts less in the uncertainty


def describe_features(features: np.ndarray, feature_scale: np.ndarray) -> np.ndarray:
    """Return the means and log deviations of (feature, y, x) maps, given their (2, feature) mean and deviation."""
    values = features.reshape(len(features), -1).astype(np.float32)
    center, deviation = feature_scale
    return np.concatenate(
        [(values.mean(axis=1) - center) / deviation, np.log(values.std(axis=1) / deviation + _DEVIATION_OFFSET)]
    )


def sample_labels(slab: Slab, z: int, step: int) -> np.ndarray:
    """Return the label indices of slice `z` on the working grid, with UNPREDICTED outside the mask."""
    labels = slab.label_indices[z, ::step, ::step].astype(np.int32)
    return labels if slab.mask is None else np.where(slab.mask[z, ::step, ::step], labels, UNPREDICTED)


class LabelSums(NamedTuple):
    """Sums over the working pixels that are predicted as each label."""

    pixel_counts: np.ndarray
    uncertainties: np.ndarray  # of 1 minus the label's probability
    perimeters: np.ndarray  # the number of pixel sides that touch another label

    @classmethod
    def from_slice(cls, labels: np.ndarray, confidence: np.ndarray, label_count: int) -> Self:
        """Measure the (y, x) result of `sample_labels`, and the slab's `confidence` on the same grid."""

        def sum_by_label(indices: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
            return np.bincount(indices.ravel() - UNPREDICTED, weights, label_count + 1)[1:].astype(np.float64)

        sides = []
        for first, second in (labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1]):
            differs = first != second
            sides += [first[differs], second[differs]]
        counts = sum_by_label(labels)
        uncertainties = counts - sum_by_label(labels, confidence.ravel()) / _MAX_CONFIDENCE
        return cls(counts, uncertainties, sum_by_label(np.concatenate(sides)))

    @classmethod
    def from_parts(cls, parts: list[Self]) -> Self:
        return cls(*np.sum(parts, axis=0))

    @property
    def fractions(self) -> np.ndarray:
        return np.asarray(self.pixel_counts / max(self.pixel_counts.sum(), 1))

    def compute_uncertainty(self, reference: Self) -> float:
        """Return the mean over labels of their mean uncertainty, ignoring labels much rarer than in `reference`."""
        weights = np.minimum(self.fractions / (_RARE_FRACTION * reference.fractions + 1e-9), 1)
        return float(weights @ (self.uncertainties / np.maximum(self.pixel_counts, 1)) / max(weights.sum(), 1e-9))

    def compute_width(self, reference: Self) -> float:
        """Return the ratio of area to perimeter of all labels but the most frequent one of `reference`."""
        is_object = np.arange(len(self.pixel_counts)) != reference.pixel_counts.argmax()
        return float((self.pixel_counts[is_object].sum() + 1) / (self.perimeters[is_object].sum() + 1))
