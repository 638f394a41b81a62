"""Gather the evidence on one target, and predict its Dice. See docs/methods/status.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusion_engine.core.images import Scan
from fusion_engine.multiatlas.agreement import IndependentWarps
from fusion_engine.multiatlas.coarse_validation import calibrate_coarsely
from fusion_engine.multiatlas.mirroring import is_mirrored
from fusion_engine.multiatlas.pipeline import InitialAlignment, RegisteredFrame, Segmenter
from fusion_engine.multiatlas.plausibility import Anatomy, is_label_map, measure_atlas
from fusion_engine.multiatlas.quality import Calibration, Evidence, compute_mean_dice
from fusion_engine.multiatlas.result import Segmentation
from fusion_engine.multiatlas.settings import SegmentSettings

_MIN_ATLASES, _MIN_SUBJECTS = 3, 2  # fewer agree with each other whether they are right or wrong


class FrameAssessment(NamedTuple):
    """A segmented frame, and what it is compared with."""

    frame: Scan
    result: Segmentation
    atlases: Sequence[Anatomy]  # those of its phase
    calibration: Calibration
    agreement_errors: np.ndarray | None  # as in `Evidence`; None if no Dice is predicted

    def predict_dice(self, result: Segmentation | None = None) -> np.ndarray | None:
        """Predict the Dice of each foreground label, in this frame or in the `result` of a nearby one."""
        metrics = (result or self.result).quality_metrics
        if self.agreement_errors is None or metrics is None:
            return None
        return self.calibration.predict_dice(Evidence(self.agreement_errors, 1 - np.asarray(metrics.expected_dice)))


@dataclass(frozen=True, eq=False)
class StatusCheck:
    """The quality check of the target that has `alignment`. An unfitted `calibration` is fitted coarsely."""

    segmenter: Segmenter
    settings: SegmentSettings
    calibration: Calibration
    alignment: InitialAlignment

    @property
    def _has_enough_atlases(self) -> bool:
        infos = [self.segmenter.atlas_infos[index] for index in self.alignment.transforms]
        subjects = [info.subject or info.id for info in infos if not is_mirrored(info.id)]
        return len(subjects) >= _MIN_ATLASES and len(set(subjects)) >= _MIN_SUBJECTS

    @property
    def _uses_agreement(self) -> bool:
        return self.calibration.uses_agreement and self._has_enough_atlases

    def warp_independently(self, registered: RegisteredFrame) -> IndependentWarps | None:
        """Return the warps for `assess_frame`, which reuse those of `registered` if possible; None if it needs none."""
        if not self._uses_agreement:
            return None
        return IndependentWarps.from_frame(self.segmenter, registered, self.alignment, self.settings.registration)

    def assess_frame(self, frame: Scan, result: Segmentation, warps: IndependentWarps | None = None) -> FrameAssessment:
        """Compare `result` with the atlases of the phase of `frame`. Without `warps`, they are registered again."""
        segmenter, calibration, errors = self.segmenter, self.calibration, None
        candidates = segmenter.select_by_phase(frame.phase, self.alignment)
        if self._uses_agreement:
            fused_count = min(len(candidates), self.settings.registration.atlas_count)
            warps = warps or IndependentWarps.from_target(
                segmenter, frame, self.alignment, self.settings.registration, candidates, result.box, fused_count
            )
            errors = warps.estimate_errors(result.probabilities.label_indices)
            if not calibration.is_fitted:
                calibration = calibrate_coarsely(segmenter, self.settings, frame.phase, candidates)
        # Library formats 2 and 3 have no typical Dice, and predict from any number of atlases.
        elif not calibration.uses_agreement and (self._has_enough_atlases or not any(calibration.typical_dice)):
            errors = np.full(len(result.label_values) - 1, np.nan)
        atlases = [measure_atlas(segmenter.atlases[index], len(segmenter.label_values)) for index in candidates]
        return FrameAssessment(frame, result, atlases, calibration, errors)

    def assess_frames(
        self, frames: Sequence[Scan], results: Sequence[Segmentation], assessments: Mapping[int, FrameAssessment]
    ) -> tuple[float | None, list[str]]:
        """Return the mean predicted Dice, if any, and the reasons to doubt the entire target.

        `assessments` is by frame index. Each frame uses the nearest one in the cycle.
        """
        metrics = [result.quality_metrics for result in results if result.quality_metrics]
        warnings = self.calibration.list_warnings(metrics, self.alignment.score)
        frame_dice, thresholds, count = [], [], len(frames)
        for index, result in enumerate(results):
            nearest = assessments[min(assessments, key=lambda key: min((key - index) % count, (index - key) % count))]
            if (label_dice := nearest.predict_dice(result)) is None:
                return None, warnings
            frame_dice.append(compute_mean_dice(label_dice))
            thresholds.append(nearest.calibration.min_dice)
        dice, threshold = min(zip(frame_dice, thresholds), key=lambda pair: pair[0] - pair[1])
        if dice < threshold:
            warnings.append(f"the predicted Dice falls to {dice:.3f}, below the threshold {threshold:.3f}")
        return float(np.mean(frame_dice)), warnings

    def is_label_map(self, frame: Scan) -> bool:
        """Return whether `frame` is a label map although the atlases' images are not, as they are in shape analysis."""
        label_count, intensities = len(self.segmenter.label_values), self.segmenter.atlases[0].intensities[0]
        return is_label_map(frame.image.voxels, label_count) and not is_label_map(intensities, label_count)
