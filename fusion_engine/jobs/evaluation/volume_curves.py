"""Plot each subject's volumes against the frame number."""

import logging
import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.jobs.evaluation.volumes import Measurement, group_by_subject
from fusion_engine.jobs.outputs import OutputGuard
from fusion_engine.reporting.plots import plot_volume_curves
from fusion_engine.runtime.errors import InputError

log = logging.getLogger(__name__)

_MAX_SUBJECTS = 48  # one panel each; more would make the figure unreadable


def plot_volumes(path: Path, measurements: Sequence[Measurement], roles: CardiacLabels, guard: OutputGuard) -> None:
    units = {item.unit and item.unit.size_column for item in measurements if item.voxel_counts}
    unit = units.pop() if len(units) == 1 and not roles.labels else None
    curves = _build_volume_curves(measurements, roles, unit)
    if not curves:
        raise InputError(f"{path}: there are no volumes to plot")
    if len(curves) > _MAX_SUBJECTS:
        log.warning("plotting the first %d of %d subjects", _MAX_SUBJECTS, len(curves))
    with guard.write_atomically(path) as staged_path:
        plot_volume_curves(staged_path, dict(islice(curves.items(), _MAX_SUBJECTS)), unit or "Volume, mL")


def _build_volume_curves(
    measurements: Sequence[Measurement], roles: CardiacLabels, unit: str | None
) -> dict[str, dict[str, list[float]]]:
    """Return the sizes per frame, by subject and structure, in mL unless all share a `unit`; NaN without labels."""
    curves = {}
    for subject, group in group_by_subject(measurements).items():
        frames = [(measurement, counts) for measurement in group for counts in measurement.voxel_counts]
        chamber_volumes = iter([frame.chambers for measurement in group for frame in measurement.heart_frames])
        points: list[dict[str, float]] = []
        for measurement, counts in frames:
            if not any(counts.values()):
                points.append({})
            elif roles.labels:
                points.append(next(chamber_volumes).to_dict())
            else:
                size = measurement.unit.voxel_size if unit and measurement.unit else measurement.voxel_ml
                points.append({measurement.legend.get_name(label): count * size for label, count in counts.items()})
        if names := dict.fromkeys(name for point in points for name in point):
            curves[subject] = {
                name: [point.get(name, 0.0) if point else math.nan for point in points] for name in names
            }
    return curves
