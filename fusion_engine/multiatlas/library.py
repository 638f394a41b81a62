"""Segment a target with an atlas library: prepared atlases, and the corrector and calibration trained on them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from fusion_engine.core.images import Scan
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.probabilities import TRUNCATION_WARNING
from fusion_engine.fusion.problem import FusionProblem
from fusion_engine.multiatlas.agreement import IndependentWarps
from fusion_engine.multiatlas.cardiac_frames import find_reported_frames
from fusion_engine.multiatlas.cine import segment_cine
from fusion_engine.multiatlas.fingerprint import Fingerprint
from fusion_engine.multiatlas.leakage import find_leak
from fusion_engine.multiatlas.pipeline import InitialAlignment, RegisteredFrame, Segmenter
from fusion_engine.multiatlas.plausibility import measure_excluded_fractions
from fusion_engine.multiatlas.postprocessing import apply_graph_cut
from fusion_engine.multiatlas.quality import Calibration, QualityMetrics, compute_label_expected_dice
from fusion_engine.multiatlas.result import Segmentation, TargetResult
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.multiatlas.status import StatusCheck
from fusion_engine.multiatlas.structures import assess_structures
from fusion_engine.runtime.log import log_once
from fusion_engine.runtime.pool import map_parallel

if TYPE_CHECKING:
    from fusion_engine.multiatlas.corrector.model import Corrector

log = logging.getLogger(__name__)

_LABEL_MAP_WARNING = "the image looks like a label map, with a few values in constant regions: give the scan instead"


@dataclass(frozen=True, eq=False)
class Library:
    """Prepared atlases with their settings. One built from a manifest has no corrector and no fitted calibration."""

    segmenter: Segmenter
    options: dict[str, Any] = field(default_factory=dict)  # overrides of the default settings
    corrector: "Corrector | None" = None
    calibration: Calibration = field(default_factory=Calibration)
    legend: LabelLegend = field(default_factory=LabelLegend)
    fingerprints: Sequence[Fingerprint] = ()  # one per atlas; without them, no target is recognised as an atlas
    excluded_indices: frozenset[int] = frozenset()  # of the atlases that are not used

    @classmethod
    def from_atlases(cls, atlases: Sequence[Scan], options: dict[str, Any]) -> Self:
        """Prepare validated `atlases`, which are in the canonical orientation."""
        assert atlases[0].labels
        fingerprints = map_parallel(Fingerprint.from_image, [atlas.image for atlas in atlases])
        segmenter = Segmenter(atlases, SegmentSettings().apply_options(**options).registration)
        return cls(segmenter, options, legend=atlases[0].labels.legend, fingerprints=fingerprints)

    @property
    def label_names(self) -> Mapping[int, str]:
        return self.legend.names

    @property
    def settings(self) -> SegmentSettings:
        return SegmentSettings().apply_options(**self.options)

    @property
    def has_subjects(self) -> bool:
        return any(atlas.subject for atlas in self.segmenter.atlas_infos)

    def exclude_target(self, frames: Sequence[Scan]) -> Self:
        """Return the library for one subject's `frames`: if one is an atlas, without that person's atlases.

        The corrector and the calibration were trained on that atlas's labels, so they are dropped too.
        """
        if self.fingerprints and frames[0].subject and not self.has_subjects:
            message = "no atlas has a subject, so the target's subject excludes none; only copies of it are left out"
            log_once(frames[0].id, message)
        leak = find_leak(frames, self.segmenter.atlas_infos, self.fingerprints)
        if not leak.copies:
            return self
        if self.corrector:
            log.warning("%s: the library's corrector was trained on its labels, so it is not used", frames[0].id)
        excluded = self.excluded_indices | leak.excluded
        return replace(self, corrector=None, calibration=Calibration(), excluded_indices=excluded)

    def align_target(self, frames: Sequence[Scan]) -> InitialAlignment:
        """Align the `frames` of one acquisition to the atlases that are neither excluded nor of their subject."""
        return self.segmenter.align_target(frames, self.excluded_indices)

    def describe_registration(self, problem: FusionProblem) -> str:
        """Describe the registration that gave `problem`, with the number of atlases that it selected."""
        registration, is_slicewise = self.settings.registration, self.settings.fusion.resolve_defaults(problem).in_plane
        return (
            f"{'slice-wise' if is_slicewise else '3D'} {registration.method} registration of {len(problem.labels)} "
            f"atlas{'es' * (len(problem.labels) != 1)}{', refined' * registration.should_refine(is_slicewise)}"
        )

    def segment_frame(self, target: Scan, alignment: InitialAlignment) -> Segmentation:
        """Register the atlases to one frame, fuse their labels and apply the corrector."""
        return self.fuse_and_correct(self.register_atlases(target, alignment), alignment)

    def register_atlases(self, target: Scan, alignment: InitialAlignment) -> RegisteredFrame:
        return self.segmenter.register_atlases(target, alignment, self.settings.registration)

    def fuse_and_correct(self, registered: RegisteredFrame, alignment: InitialAlignment) -> Segmentation:
        """Fuse the warped atlases, apply the corrector if there is one, and attach the quality metrics."""
        log_once(registered.target.id, self._describe_pipeline(registered.problem), logging.INFO)
        probabilities = registered.fuse_labels(self.settings.fusion).probabilities
        if self.corrector:
            from fusion_engine.multiatlas.corrector.model import FusedFrame

            corrected = self.corrector.correct_frame(FusedFrame.from_fusion(registered, probabilities, alignment))
            probabilities = replace(corrected, is_truncated=probabilities.is_truncated)
        expected_dice = compute_label_expected_dice(probabilities, len(registered.label_values))
        metrics = QualityMetrics(expected_dice, registered.similarity, measure_excluded_fractions(registered))
        return replace(registered.to_segmentation(probabilities), quality_metrics=metrics)

    def _describe_pipeline(self, problem: FusionProblem) -> str:
        fusion = self.settings.fusion
        summary = fusion.resolve_defaults(problem).format_summary(fusion.method)
        return f"{self.describe_registration(problem)}; {summary}{'; the learned corrector' * bool(self.corrector)}"


def segment_target(library: Library, frames: Sequence[Scan], alignment: InitialAlignment) -> TargetResult:
    """Segment a single frame or a cine, and compute its quality status and its columns of `summary.csv`."""
    # The corrector and the calibration were trained on the atlases' own contrast, which for CT is that of the window.
    if alignment.contrast.atlas_set or library.segmenter.lacks_hounsfield_units(frames[0]):
        if library.corrector:
            cause = "has another contrast than" if alignment.contrast.atlas_set else "is not in Hounsfield units like"
            log.warning("%s: %s the atlases, so the corrector is not used", frames[0].id, cause)
        library = replace(library, corrector=None, calibration=Calibration())
    check = StatusCheck(library.segmenter, library.settings, library.calibration, alignment)
    columns: dict[str, Any] = {}
    if len(frames) == 1:
        results, warps = _segment_single_frame(library, frames[0], check)
    else:
        results = segment_cine(library.segmenter, library.settings, frames, alignment, library.fuse_and_correct)
    warnings = [TRUNCATION_WARNING] * any(result.probabilities.is_truncated for result in results)
    if library.settings.graph_cut:
        results = apply_graph_cut(results, frames)
    if len(frames) == 1:
        assessments = {0: check.assess_frame(frames[0], results[0], warps)}
    else:
        ed_index, es_index = find_reported_frames(results)
        columns = {"ed_frame": ed_index + 1, "es_frame": es_index + 1}
        assessments = {
            index: check.assess_frame(replace(frames[index], phase=phase), results[index])
            for index, phase in ((ed_index, "ED"), (es_index, "ES"))
        }
    predicted_dice, frame_warnings = check.assess_frames(frames, results, assessments)
    reasons, structures = assess_structures(list(assessments.values()), library.legend, frame_warnings + warnings)
    if check.is_label_map(frames[0]):  # it is the cause of all other reasons
        reasons = [_LABEL_MAP_WARNING]
        structures = [item._replace(status="suspect", message=_LABEL_MAP_WARNING) for item in structures]
    columns = ({} if predicted_dice is None else {"predicted_dice": round(predicted_dice, 3)}) | columns
    return TargetResult(results, "suspect" if reasons else "ok", "; ".join(reasons), columns, structures)


def _segment_single_frame(
    library: Library, frame: Scan, check: StatusCheck
) -> tuple[list[Segmentation], IndependentWarps | None]:
    """Segment `frame`, and keep of its warped atlases only what `check` needs."""
    registered = library.register_atlases(frame, check.alignment)
    return [library.fuse_and_correct(registered, check.alignment)], check.warp_independently(registered)
