"""Decide the status of each structure of a target, and whether they make the target suspect."""

from collections.abc import Iterator, Sequence

import numpy as np

from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.imaging.overlap import count_voxels
from fusion_engine.multiatlas.plausibility import compute_size_ratios, find_missing_anatomy
from fusion_engine.multiatlas.result import StructureResult
from fusion_engine.multiatlas.status import FrameAssessment
from fusion_engine.runtime.log import format_list

_MIN_DICE = 0.5  # below it, a structure is suspect even if the atlases do no better
_DICE_MARGIN = 0.15  # below the typical predicted Dice: one label varies about twice as much as the mean
_MIN_UNUSUAL_FRACTION = 0.1  # of the structures, to make the target suspect: among a hundred, a few always are
_MAX_TOTAL_DEVIATIONS, _MAX_DEVIATIONS = 2.5, 3.5  # of a size; disease enlarges one structure more than it does all
_MAX_LISTED_NAMES = 4


def assess_structures(
    assessments: Sequence[FrameAssessment], legend: LabelLegend, warnings: Sequence[str]
) -> tuple[list[str], list[StructureResult]]:
    """Return all reasons why a target is `suspect`, the specific causes first, and the result for each structure.

    `assessments` are of the target's one frame, or of ED and then ES. `warnings` apply to every structure.
    """
    values = assessments[0].result.label_values[1:].tolist()
    names, volumes = list(map(legend.get_name, values)), list(map(_measure_volumes, assessments))
    cuts: dict[str, set[int]] = {}
    unusual: dict[int, str] = {}
    for item, item_volumes in zip(assessments, volumes):
        for cause, is_affected in find_missing_anatomy(item.frame, item.result, item.atlases).items():
            cuts.setdefault(f"cut off by {cause}", set()).update(np.flatnonzero(is_affected).tolist())
        unusual = dict(_list_unusual_structures(item, item_volumes)) | unusual
    general = [*filter(None, map(_describe_total_size, assessments, volumes))][:1] + list(warnings)
    reasons = [
        f"the anatomy is {cause} ({format_list([names[index] for index in sorted(indices)], _MAX_LISTED_NAMES)})"
        for cause, indices in cuts.items()
        if indices
    ] + general
    if not reasons and len(unusual) >= _MIN_UNUSUAL_FRACTION * len(values):
        reasons = [format_list([f"{names[index]} ({unusual[index]})" for index in sorted(unusual)], _MAX_LISTED_NAMES)]
    predictions = [dice for item in assessments if (dice := item.predict_dice()) is not None]
    label_dice = np.fmin.reduce([*predictions, np.full(len(values), np.nan)]).tolist()

    def build_result(index: int) -> StructureResult:
        value, volume, dice = values[index], float(volumes[0][index]), label_dice[index]
        faults = [cause for cause, indices in cuts.items() if index in indices] + [unusual.get(index)]
        low_dice = [f"predicted Dice {dice:.2f}"] if volume and dice < _MIN_DICE else []
        message = "; ".join([*filter(None, faults)] or low_dice or general)
        volume_ml, predicted_dice = float(f"{volume / 1000:.6g}"), None if np.isnan(dice) else round(dice, 3)
        status = "suspect" if message else "ok"
        return StructureResult(value, legend.names.get(value, ""), volume_ml, predicted_dice, status, message)

    return reasons, list(map(build_result, range(len(values))))


def _measure_volumes(item: FrameAssessment) -> np.ndarray:
    """Return the volume of each foreground label, in mm³."""
    counts = count_voxels(item.result.probabilities.label_indices, len(item.result.label_values))
    return counts[1:] * item.frame.grid.voxel_volume


def _describe_total_size(item: FrameAssessment, volumes: np.ndarray) -> str | None:
    """Describe the sum of `volumes` if it is implausible, which suggests a wrong voxel size."""
    atlas_totals = np.sum([atlas.volumes for atlas in item.atlases], axis=1, keepdims=True)
    [ratio] = compute_size_ratios(volumes.sum(keepdims=True), atlas_totals, _MAX_TOTAL_DEVIATIONS)
    if np.isnan(ratio):
        return None
    total = "" if 1 in item.frame.grid.shape else f"{volumes.sum() / 1000:.4g} mL, "
    return f"the anatomy has an implausible size ({total}{ratio:.2g} times the atlases' mean): check the voxel size"


def _list_unusual_structures(item: FrameAssessment, volumes: np.ndarray) -> Iterator[tuple[int, str]]:
    """Yield the index and the fault of each foreground label that differs from the atlases'. The last one counts."""
    if (dice := item.predict_dice()) is not None:
        typical_dice = np.broadcast_to(item.calibration.typical_dice, len(volumes))
        for index in np.flatnonzero((dice < typical_dice - _DICE_MARGIN) & (volumes > 0)).tolist():
            yield index, f"predicted Dice {dice[index]:.2f}, typically {typical_dice[index]:.2f}"
    ratios = compute_size_ratios(volumes, np.array([atlas.volumes for atlas in item.atlases]), _MAX_DEVIATIONS)
    for index in np.flatnonzero(np.isfinite(ratios)).tolist():
        yield index, f"implausible size, {ratios[index]:.2g} times the atlases' mean" if volumes[index] else "not found"
