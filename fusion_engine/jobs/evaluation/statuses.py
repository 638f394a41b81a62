"""The statuses that a run gave to its label maps and to their structures."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fusion_engine.io.manifest import Row
from fusion_engine.io.tables import parse_number
from fusion_engine.jobs.batch.summary import SUMMARY_FILE, Origin, read_summary
from fusion_engine.jobs.evaluation.run_results import read_structures
from fusion_engine.runtime.errors import InputError


class Status(NamedTuple):
    status: str = "ok"
    message: str = ""
    predicted_dice: float = math.nan


class RunStatuses:
    """Looks up rows in `summary`, if that is what is measured, and else in the summary.csv beside their labels."""

    def __init__(self, summary: Mapping[str, Mapping[str, str]], origins: Mapping[Path, Origin]) -> None:
        self._summary, self._origins = summary, origins
        self._read_summary, self._read_structures = cache(read_summary), cache(read_structures)

    def get_case_status(self, row: Row) -> Status:
        cells = self._summary.get(row.id)
        if cells is None and row.labels and row.labels in self._origins:
            with suppress(InputError):  # `RunResults` reports an unreadable summary
                cells = self._read_summary(row.labels.resolve().parent / SUMMARY_FILE).get(self._origins[row.labels].id)
            if cells and cells["status"] == "failed":  # the file is that of an earlier run
                cells = None
        return Status(cells["status"], cells["message"]) if cells else Status()

    def get_structure_statuses(self, row: Row) -> dict[int, Status]:
        """Return the rows of structures.csv by label value; none for an edited label map, which they do not judge."""
        if not (origin := self._origins.get(row.get_labels_path())) or origin.is_edited:
            return {}
        statuses = {}
        for cells in self._read_structures(row.get_labels_path().resolve().parent).get(origin.id, []):
            if (label := parse_number(cells.get("label"))).is_integer() and cells.get("status"):
                dice = parse_number(cells.get("predicted_dice"))
                statuses[int(label)] = Status(cells["status"], cells.get("message", ""), dice)
        return statuses
