"""Review a run: list its cases, save corrected labels, accept or reject them, and turn accepted ones into atlases."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fusion_engine.core.images import LabelMap
from fusion_engine.imaging.conversion import to_labels
from fusion_engine.io.manifest import Row
from fusion_engine.io.reading import read_volume
from fusion_engine.io.tables import parse_number
from fusion_engine.io.writing import write_labels
from fusion_engine.jobs.batch.annotation import update_summary
from fusion_engine.jobs.batch.edits import get_modification_time
from fusion_engine.jobs.batch.records import STATE_DIRECTORY
from fusion_engine.jobs.batch.summary import (
    ACCEPTED,
    REJECTED,
    REVIEW_COLUMN,
    SUMMARY_FILE,
    find_origins,
    read_run_summary,
    read_summary,
)
from fusion_engine.jobs.evaluation.run_inputs import read_run_record
from fusion_engine.jobs.evaluation.run_results import read_result_rows, read_structures
from fusion_engine.jobs.review_atlases import append_atlases
from fusion_engine.jobs.review_formats import synchronize_formats
from fusion_engine.runtime.errors import InputError, UsageError
from fusion_engine.runtime.validation import check_choice

_STATUS_ORDER = ("suspect", "ok", "failed")


@dataclass(frozen=True)
class Case:
    """One target of a run. `row` has its input paths, and `row.labels` is its result, or None if it failed."""

    row: Row
    status: str
    message: str
    predicted_dice: float | None
    review: str  # ACCEPTED, REJECTED, or "" before a review
    is_edited: bool
    uncertainty: Path | None = None
    structures: Sequence[Mapping[str, str]] = ()  # its rows of structures.csv


def list_cases(directory: Path) -> list[Case]:
    """Return the cases of a run: suspect before ok before failed, then by ascending predicted Dice."""
    summary = read_run_summary(directory)
    rows = read_result_rows(directory / SUMMARY_FILE)
    origins = find_origins(row.labels for row in rows if row.labels)
    structures, cases = read_structures(directory), []
    for row in rows:
        cells = summary.get(row.id, {})
        dice, status = parse_number(cells.get("predicted_dice")), cells.get("status", "")
        is_edited = origins[row.labels].is_edited if row.labels in origins else bool(cells.get("edited"))
        outcome = status, cells.get("message", ""), None if math.isnan(dice) else dice
        uncertainty = directory / cells["uncertainty"] if cells.get("uncertainty") else None
        review = cells.get(REVIEW_COLUMN, "").lower()
        cases.append(Case(row, *outcome, review, is_edited, uncertainty, structures.get(row.id, ())))
    ranks = {status: rank for rank, status in enumerate(_STATUS_ORDER)}
    return sorted(cases, key=lambda case: (ranks.get(case.status, 0), case.predicted_dice or 0))


def save_labels(directory: Path, case: Case, values: np.ndarray) -> None:
    """Replace the case's result by the label `values`, which have its shape and storage order, and mark it edited."""
    original = read_volume(path := case.row.get_labels_path())
    expected_shape = len(original.values), *original.grid.shape
    if np.squeeze(values).shape != tuple(side for side in expected_shape if side > 1):
        raise InputError(f"{path}: has the shape {expected_shape}, but the corrected labels have {values.shape}")
    legend = to_labels(original.get_frame(0)).legend
    frames = [LabelMap.from_values(frame, original.grid, str(path)) for frame in values.reshape(expected_shape)]
    write_labels(path, [replace(frame.with_legend(legend), palette=original.palette) for frame in frames], original)
    synchronize_formats(directory, [case.row], path)
    has_records = (directory / STATE_DIRECTORY).is_dir()  # from which the summary's `edited` column is generated
    update_summary(directory, {} if has_records else {case.row.id: {"edited": path.name}})


def set_reviews(directory: Path, decisions: Mapping[str, str]) -> None:
    """Write `decisions` (ACCEPTED, REJECTED or "", by id) to summary.csv, and mark the results that were edited."""
    cases = list_cases(directory)
    statuses = {case.row.id: case.status for case in cases}
    for case_id, decision in decisions.items():
        check_choice("review", decision, (ACCEPTED, REJECTED, ""))
        if case_id not in statuses:
            raise UsageError(f"{directory / SUMMARY_FILE}: has no case with the id {case_id!r}")
        if decision == ACCEPTED and statuses[case_id] == "failed":
            raise UsageError(f"{case_id} failed, so it has no labels to accept")
    synchronize_formats(directory, [case.row for case in cases if case.status != "failed"])
    update_summary(directory, {case_id: {REVIEW_COLUMN: decision} for case_id, decision in decisions.items()})


def add_to_atlases(directory: Path, manifest: Path) -> list[str]:
    """Append the run's accepted cases to `manifest`, which is created if missing, and return their ids.

    Their labels are copied beside it, so that a later run cannot change an atlas. Adding a case again updates its copy.
    """
    cases = [case for case in list_cases(directory) if case.review == ACCEPTED and case.status != "failed"]
    if not cases:
        raise InputError(f"{directory / SUMMARY_FILE}: no case has the {REVIEW_COLUMN} {ACCEPTED!r}")
    synchronize_formats(directory, rows := [case.row for case in cases])
    summary = read_summary(directory / SUMMARY_FILE)
    if not read_run_record(directory).get("settings", {}).get("instances"):  # else the model learned classes
        rows = [_select_training_labels(directory, case, summary.get(case.row.id, {})) for case in cases]
    append_atlases(manifest, rows, summary)
    return [row.id for row in rows]


def _select_training_labels(directory: Path, case: Case, cells: Mapping[str, str]) -> Row:
    """Return the case's row, with its instance ids as labels if it has any: `train --instances` needs those."""
    if not cells.get("instances"):
        return case.row
    labels, instances = case.row.get_labels_path(), directory / cells["instances"]
    if case.is_edited and get_modification_time(labels) > get_modification_time(instances):
        raise InputError(f"{labels} was edited, but the model learns from object ids; correct {instances} instead")
    return replace(case.row, labels=instances)
