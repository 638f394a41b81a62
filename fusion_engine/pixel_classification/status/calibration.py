"""What a model stores to judge an image, and the score. The string keys are the file format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion_engine.io.archive import ArchiveContent, require_valid, validate_array
from fusion_engine.pixel_classification.status.evidence import LabelSums, describe_features

# What the message says of an image whose features moved as they do under each perturbation of the training images.
CAUSES = {
    "inverted": "probably inverted in contrast, compared with the training images",
    "zoomed_in": "probably more magnified than the training images",
    "zoomed_out": "probably less magnified than the training images",
    "blank": "probably blank, or mostly noise",
    "blurred": "probably blurred or out of focus, compared with the training images",
    "noisy": "probably much noisier than the training images",
    "brighter": "probably much brighter than the training images, whose absolute intensities the model uses",
    "darker": "probably much darker than the training images, whose absolute intensities the model uses",
}
_UNKNOWN_CAUSE = "unlike the training images: probably another modality, stain or specimen"
_HARMLESS_CAUSES = ("blurred", "noisy")  # many models tolerate these, so the prediction decides

# The rounded weights of a logistic regression for a failed prediction, fitted to both learners on held-out training
# images of six data sets, as they are and perturbed.
_BIAS, _DISTANCE_WEIGHT, _PROJECTION_WEIGHT, _UNCERTAINTY_WEIGHT, _WIDTH_WEIGHT = -7.5, 3.0, 7.0, 7.0, 2.5
_MAX_DISTANCE = 3.0
_MIN_PROTOTYPE_NORM = 0.6  # a projection on a shorter prototype would amplify sampling noise
_UNCERTAINTY_OFFSET = 0.01  # keeps the ratio stable for a model that is almost always certain
_MAX_RESIDUAL = 0.75  # fraction of the feature shift that a named cause may leave unexplained


@dataclass(frozen=True, eq=False)
class StatusCalibration:
    """The learned features and the predictions of the training images."""

    feature_scale: np.ndarray  # (2, feature): mean and deviation
    center: np.ndarray  # the mean result of `describe_features`
    whitening: np.ndarray  # gives harmless variation a root mean square norm of about 1
    prototypes: dict[str, np.ndarray]  # the whitened shift by cause
    reference: LabelSums
    threshold: float = 0.0  # of the score

    def compute_shift(self, features: np.ndarray) -> np.ndarray:
        """Return the whitened difference between (feature, y, x) maps and those of the training images."""
        return np.asarray(self.whitening @ (describe_features(features, self.feature_scale) - self.center))

    def compute_score(self, shift: np.ndarray, sums: LabelSums) -> float:
        """Return the log-odds that the prediction has failed."""
        reference = self.reference
        prototypes = [vector for cause, vector in self.prototypes.items() if cause not in _HARMLESS_CAUSES]
        projection = max((shift @ p / max(p @ p, _MIN_PROTOTYPE_NORM**2) for p in prototypes), default=0)
        actual, expected = (s.compute_uncertainty(reference) + _UNCERTAINTY_OFFSET for s in (sums, reference))
        return float(
            _BIAS
            + _DISTANCE_WEIGHT * min(float(np.linalg.norm(shift)), _MAX_DISTANCE)
            + _PROJECTION_WEIGHT * np.clip(projection, 0, 1)
            + _UNCERTAINTY_WEIGHT * max(np.log(actual / expected), 0)
            + _WIDTH_WEIGHT * abs(np.log(sums.compute_width(reference) / reference.compute_width(reference)))
        )

    def describe_cause(self, shift: np.ndarray) -> str:
        """Name the perturbation that best explains `shift`, at half to twice its calibrated strength."""
        residuals = {
            CAUSES[cause]: np.linalg.norm(shift - np.clip(shift @ vector / max(vector @ vector, 1e-9), 0.5, 2) * vector)
            for cause, vector in self.prototypes.items()
        }
        residuals[_UNKNOWN_CAUSE] = _MAX_RESIDUAL * np.linalg.norm(shift)
        return min(residuals, key=lambda cause: float(residuals[cause]))


def pack_calibration(calibration: StatusCalibration) -> ArchiveContent:
    arrays = {
        "status/feature_scale": calibration.feature_scale,
        "status/center": calibration.center,
        "status/whitening": calibration.whitening,
        "status/prototypes": np.array(list(calibration.prototypes.values())),
        "status/reference": np.array(calibration.reference),
    }
    return {"causes": list(calibration.prototypes), "threshold": calibration.threshold}, arrays


def unpack_calibration(
    metadata: Mapping[str, Any], arrays: Mapping[str, np.ndarray], label_count: int, feature_count: int
) -> StatusCalibration:
    """Unpack and validate a calibration. Call it under `wrap_read_errors`."""

    def get_array(name: str, *shape: int) -> np.ndarray:
        return validate_array(arrays[f"status/{name}"], f"status {name}", shape)

    causes, threshold, size = metadata["causes"], float(metadata["threshold"]), 2 * feature_count
    scale, reference = get_array("feature_scale", 2, feature_count), get_array("reference", 3, label_count)
    require_valid(set(causes) <= set(CAUSES) and np.isfinite(threshold), "status causes")
    require_valid(scale[1].min() > 0 and reference.min() >= 0, "status statistics")
    prototypes = dict(zip(causes, get_array("prototypes", len(causes), size)))
    center, whitening = get_array("center", size), get_array("whitening", size, size)
    return StatusCalibration(scale, center, whitening, prototypes, LabelSums(*reference), threshold)
