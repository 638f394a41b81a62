"""Compute each subject's ejection fraction and mass from the volumes of its frames."""

import logging
from collections.abc import Sequence

from fusion_engine.analysis import clinical
from fusion_engine.analysis.cardiac_phase import select_ed_es_frames
from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.jobs.evaluation.run_results import RunResults
from fusion_engine.jobs.evaluation.volumes import Measurement, TableRow, group_by_subject
from fusion_engine.runtime.errors import InputError

log = logging.getLogger(__name__)


def build_function_table(
    all_measurements: Sequence[Measurement], roles: CardiacLabels, results: RunResults
) -> list[TableRow]:
    """Return one row per subject. A subject with a failed row gets no measures, since its ED or ES may be that row."""
    table = []
    for subject, measurements in group_by_subject(all_measurements).items():
        try:
            row = compute_function(measurements, roles)
        except InputError as error:
            row = {**clinical.compute_cardiac_function(None, None, roles), "ed": None, "es": None}
            row |= {"status": "failed", "message": str(error)}
        if row["message"] and all(item.status != "failed" for item in measurements):  # else already logged
            level = logging.ERROR if row["status"] == "failed" else logging.WARNING
            log.log(level, "subject %s: %s", subject, row["message"])
        origin_columns = results.get_origin_columns(*(item.row.labels for item in measurements))
        table.append({"subject": subject, **row, **origin_columns})
    return table


def compute_function(measurements: Sequence[Measurement], roles: CardiacLabels) -> TableRow:
    """Return the cells of one subject, or raise `InputError`."""
    _check_subject(measurements, roles)
    frames = [frame for item in measurements for frame in item.heart_frames]
    diastole, systole = select_ed_es_frames(frames)
    warnings = [f"{item.row.id}: {item.message}" for item in measurements if item.status == "suspect"]
    warnings += [
        f"{item.row.id}, {item.legend.get_name(label)}: {structure.message}"
        for item in measurements
        for label, structure in item.structures.items()
        if item.status == "ok" and label in roles.labels and structure.status != "ok"
    ]
    warnings += clinical.list_quality_warnings(diastole, systole)
    phases = {"ed": diastole, "es": systole}
    missing = [f"there is no {phase.upper()} frame" for phase, frame in phases.items() if not frame]
    return {
        **clinical.compute_cardiac_function(diastole, systole, roles),
        **{phase: frame.name if frame else None for phase, frame in phases.items()},
        "status": "suspect" if warnings else "ok",
        "message": "; ".join(warnings + missing),
    }


def _check_subject(measurements: Sequence[Measurement], roles: CardiacLabels) -> None:
    if failed := [item for item in measurements if item.status == "failed"]:
        raise InputError(f"{failed[0].row.id} failed: {failed[0].message}")
    files = ", ".join(str(item.row.labels) for item in measurements)
    if len(measurements) > 1 and any(len(item.voxel_counts) > 1 for item in measurements):
        raise InputError(f"a cine must be its subject's only row, but the subject has {files}")
    for item in measurements:
        if empty := [number for number in item.phases if not any(item.voxel_counts[number - 1].values())]:
            raise InputError(f"{item.row.labels}: the {item.phases[empty[0]]} frame, {empty[0]}, has no labels")
    present = {label for item in measurements for counts in item.voxel_counts for label in counts}
    if missing := [label for label in roles.labels if label not in present]:
        available = ", ".join(map(str, sorted(present))) or "none"
        raise InputError(f"there is no label {missing[0]} in {files}; the labels are {available}")
