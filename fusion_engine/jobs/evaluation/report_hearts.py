"""The heart function of each subject of a report."""

import math
import re
from collections.abc import Mapping, Sequence

from fusion_engine.analysis.clinical import CardiacLabels
from fusion_engine.io.manifest import Row
from fusion_engine.jobs.evaluation.heart_function import build_function_table
from fusion_engine.jobs.evaluation.run_results import RunResults
from fusion_engine.jobs.evaluation.statuses import RunStatuses
from fusion_engine.jobs.evaluation.volumes import measure_rows
from fusion_engine.reporting.html import HeartFunction

_CAVITY_NAME = "({side}ventric(le|ular)|{side[0]}v)(cavity|c|bloodpool|blood)?"  # nnU-Net's ACDC has LVC and MLV
_ROLE_NAMES = (
    _CAVITY_NAME.format(side="left"),
    "(leftventric(le|ular)|lv)?(myocardium|myo)|mlv",
    _CAVITY_NAME.format(side="right"),
)
_MEASURES = {
    "edv_ml": "LV end-diastolic volume, mL",
    "esv_ml": "LV end-systolic volume, mL",
    "ef_percent": "LV ejection fraction, %",
    "lvm_g": "LV mass, g",
    "rv_edv_ml": "RV end-diastolic volume, mL",
    "rv_esv_ml": "RV end-systolic volume, mL",
    "rv_ef_percent": "RV ejection fraction, %",
}


def find_cardiac_labels(names: Mapping[int, str]) -> CardiacLabels:
    """Return the roles that label `names` state without doubt; none unless one is the myocardium."""
    keys = {value: re.sub(r"[\W_]", "", name.lower()) for value, name in names.items()}
    matches = [[value for value, key in keys.items() if re.fullmatch(pattern, key)] for pattern in _ROLE_NAMES]
    if not matches[1] or any(len(values) > 1 for values in matches):
        return CardiacLabels()
    return CardiacLabels(*(values[0] if values else None for values in matches))


def measure_hearts(
    rows: Sequence[Row], roles: CardiacLabels, summary: dict[str, dict[str, str]], results: RunResults
) -> dict[str, HeartFunction]:
    """Return the heart function of each row's subject, by the row's id."""
    by_subject = {}
    measurements = measure_rows(rows, roles, RunStatuses(summary, results.origins), results, None)
    for cells in build_function_table(measurements, roles, results):
        values = {name: cells.get(column) for column, name in _MEASURES.items()}
        measures = {name: value for name, value in values.items() if isinstance(value, float) and not math.isnan(value)}
        by_subject[cells["subject"]] = HeartFunction(measures, str(cells["message"]))
    return {row.id: by_subject[row.subject or row.id] for row in rows}
