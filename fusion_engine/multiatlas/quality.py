"""Predict the Dice of a segmentation without reference labels. docs/methods/status.md has the formulas."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fusion_engine.core.probabilities import Probabilities
from fusion_engine.imaging.overlap import count_voxels
from fusion_engine.registration.initialization.model import MIN_INITIALIZATION_SCORE

# Either alone is common in good results; another organ or view falls below both.
_LOW_ALIGNMENT_SCORE, _LOW_EXPECTED_DICE = 0.89, 0.895
_MIN_SIMILARITY_FRACTION = 0.5  # of the held-out atlases' median; higher flags more targets
_PRIOR_FRAME_COUNT = 4  # the weight of a prior, in held-out frames: one frame's error varies about twice as much
_MIN_ERROR = 0.01  # keeps the ratio of two errors finite
_FUSION_WEIGHTS = 0.0, 0.25, 0.5, 0.75, 1.0
_DICE_MARGIN = 0.07  # below the typical predicted Dice: midway between a median result and one that is 0.15 worse


class QualityMetrics(NamedTuple):
    """The quality metrics of one segmented frame."""

    expected_dice: float | np.ndarray  # per foreground label, or their mean: see `compute_label_expected_dice`
    similarity: float  # the warped atlases' mean NMI with the target, minus 1
    # (cause, foreground label): the fractions of the warped atlases that are masked out, and that are in fill
    excluded_fractions: np.ndarray | None = None


class Evidence(NamedTuple):
    """Two uncalibrated estimates of 1 minus the Dice, per foreground label. NaN stands for no estimate."""

    agreement_errors: np.ndarray  # see `IndependentWarps.estimate_errors`
    fusion_errors: np.ndarray  # 1 minus `compute_label_expected_dice`


def compute_label_expected_dice(probabilities: Probabilities, label_count: int) -> np.ndarray:
    """Compute the soft Dice between the predicted labels and the probabilities, per foreground label.

    A label that has some probability but is predicted nowhere scores 0, and one that has none NaN.
    """
    predicted, (voxels, labels, weights) = probabilities.label_indices.reshape(-1), probabilities.votes
    sizes = count_voxels(predicted, label_count)
    has_votes = np.zeros(len(predicted), bool)
    has_votes[voxels] = True
    certain = sizes - np.bincount(predicted[has_votes], minlength=label_count)
    overlap = certain + np.bincount(labels, weights * (predicted[voxels] == labels), label_count)
    with np.errstate(invalid="ignore"):
        return (2 * overlap / (sizes + certain + np.bincount(labels, weights, label_count)))[1:]


def average_finite(values: np.ndarray) -> np.ndarray:
    """Average along the first axis without the NaNs. Unlike `np.nanmean`, return NaN for none without a warning."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)


def compute_mean_dice(label_dice: float | np.ndarray) -> float:
    """Average `label_dice` without the NaNs; 0 if all are NaN."""
    return float(np.nan_to_num(average_finite(np.atleast_1d(label_dice))))


@dataclass(frozen=True)
class Calibration:
    """A linear map from `Evidence` to Dice, and the values below which a target is `suspect`.

    A tuple has one value for all labels, or one per foreground label. The defaults are for atlases that were not
    cross-validated.
    """

    agreement_weights: tuple[float, ...] = (1.0,)
    fusion_weights: tuple[float, ...] = (0.0,)
    offset: float = 0.0
    min_dice: float = 0.6  # of the mean over the labels
    min_similarity: float = 0.02
    typical_dice: tuple[float, ...] = (0.0,)  # the held-out atlases' median; 0 where it is unknown

    @classmethod
    def from_held_out(cls, evidence: Sequence[Evidence], true_dice: np.ndarray, similarities: Sequence[float]) -> Self:
        """Fit to the held-out frames of a library, which were segmented as targets will be.

        `true_dice` is (frame, foreground label), with NaN for the labels that are not scored.
        """
        if not evidence:
            return cls()
        agreement_errors, fusion_errors = np.swapaxes(evidence, 0, 1)
        agreement_scales = fit_error_scales(agreement_errors, true_dice)
        fusion_scales = fit_error_scales(fusion_errors, true_dice)
        min_similarity = _MIN_SIMILARITY_FRACTION * float(np.median(similarities))
        candidates = [
            cls(tuple((1 - w) * agreement_scales), tuple(w * fusion_scales), min_similarity=min_similarity)
            for w in _FUSION_WEIGHTS
        ]

        def compute_loss(calibration: Self) -> float:
            return float(np.nansum(np.abs([calibration.predict_dice(item) for item in evidence] - true_dice)))

        best = min(candidates, key=compute_loss)
        return best.with_typical_dice(np.array([best.predict_dice(item) for item in evidence]))

    def with_typical_dice(self, dice: np.ndarray) -> Self:
        """Set `typical_dice` and `min_dice` from the (frame, foreground label) `dice` of held-out frames."""
        scored = np.ma.masked_invalid(dice)
        min_dice = float(np.ma.median(scored.mean(axis=1))) - _DICE_MARGIN
        typical_dice = tuple(np.ma.median(scored, axis=0).filled(0).tolist())
        return replace(self, min_dice=min_dice, typical_dice=typical_dice)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that a library file stores."""
        return {
            "agreement_weights": list(map(float, self.agreement_weights)),
            "fusion_weights": list(map(float, self.fusion_weights)),
            "offset": self.offset,
            "doubtful_dice": self.min_dice,
            "doubtful_similarity": self.min_similarity,
            "typical_dice": list(self.typical_dice),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Restore the result of `to_dict`, or the line from expected to true Dice that formats 2 and 3 store."""
        thresholds = float(stored["doubtful_dice"]), float(stored["doubtful_similarity"])
        if "slope" in stored:
            slope, intercept = float(stored["slope"]), float(stored["intercept"])
            return cls((0.0,), (slope,), 1 - slope - intercept, *thresholds)
        agreement_weights, fusion_weights, typical_dice = (
            tuple(map(float, stored[key])) for key in ("agreement_weights", "fusion_weights", "typical_dice")
        )
        return cls(agreement_weights, fusion_weights, float(stored["offset"]), *thresholds, typical_dice)

    @property
    def is_fitted(self) -> bool:
        return self != Calibration()

    @property
    def uses_agreement(self) -> bool:
        return any(self.agreement_weights)

    def predict_dice(self, evidence: Evidence) -> np.ndarray:
        """Predict the Dice of each foreground label; NaN for one that neither the result nor an atlas has."""
        agreement_errors, fusion_errors = evidence
        if not np.isfinite(agreement_errors).any():
            agreement_errors = fusion_errors
        errors = agreement_errors * self.agreement_weights + np.nan_to_num(fusion_errors) * self.fusion_weights
        return np.clip(1 - self.offset - errors, 0, 1)

    def list_warnings(self, frame_metrics: Sequence[QualityMetrics], alignment_score: float) -> list[str]:
        """Return the reasons to doubt that the atlases were registered to the right anatomy, in the worst frame."""
        warnings = []
        has_low_dice = min(compute_mean_dice(metrics.expected_dice) for metrics in frame_metrics) < _LOW_EXPECTED_DICE
        if alignment_score < MIN_INITIALIZATION_SCORE or (alignment_score < _LOW_ALIGNMENT_SCORE and has_low_dice):
            warnings.append(
                f"the anatomy was not clearly found (its similarity to the atlases is {max(alignment_score, 0):.0%} "
                "of their similarity to each other): check the anatomy and view, or give landmarks"
            )
        if min(metrics.similarity for metrics in frame_metrics) < self.min_similarity:
            warnings.append("the warped atlases do not resemble the image: it may be noise, or show other anatomy")
        return warnings


def fit_error_scales(
    estimated_errors: np.ndarray, true_dice: np.ndarray, frame_weight: float | None = None
) -> np.ndarray:
    """Return, per label, the ratio of the true to the (frame, label) `estimated_errors`.

    Each is shrunk towards the ratio over all labels. With a `frame_weight`, for frames that represent the targets
    only in part, each frame counts that much, and the ratio over all labels is shrunk towards 1.
    """
    is_scored = np.isfinite(estimated_errors + true_dice)
    if not is_scored.any():
        return np.ones(true_dice.shape[1])
    estimated, true = (
        np.where(is_scored, np.maximum(errors, _MIN_ERROR), 0).sum(axis=0)
        for errors in (estimated_errors, 1 - true_dice)
    )

    def shrink_ratio(ratio: Any, frame_count: Any, prior: float) -> Any:
        weight = frame_count * (frame_weight or 1)
        return (weight * ratio + _PRIOR_FRAME_COUNT * prior) / (weight + _PRIOR_FRAME_COUNT)

    overall = true.sum() / estimated.sum()
    overall = shrink_ratio(overall, len(true_dice), 1) if frame_weight else overall
    return shrink_ratio(true / np.maximum(estimated, _MIN_ERROR), is_scored.sum(axis=0), overall)
