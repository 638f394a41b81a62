"""Measure the label volumes or areas in each row's label map."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusion_engine.analysis import clinical
from fusion_engine.analysis.clinical import CardiacLabels, HeartFrame
from fusion_engine.analysis.size_units import SizeUnit
from fusion_engine.core.images import LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.label_names import LabelTable, match_label_names
from fusion_engine.io.manifest import Row
from fusion_engine.jobs.evaluation.run_results import RunResults
from fusion_engine.jobs.evaluation.statuses import RunStatuses, Status
from fusion_engine.pixel_classification.pixel_size import get_pixel_size
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.log import log_once
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import track_progress

log = logging.getLogger(__name__)

type TableRow = dict[str, object]
_MAX_CONCURRENT_MAPS = 4  # each holds a whole cine in memory
_NO_LABELS = LabelTable("", (), {})


@dataclass(frozen=True)
class Measurement:
    """The label volumes of one manifest row."""

    row: Row
    status: str = "ok"
    message: str = ""
    voxel_ml: float = math.nan  # the volume of one voxel
    voxel_counts: list[dict[int, int]] = field(default_factory=list)  # per frame, by label value
    heart_frames: list[HeartFrame] = field(default_factory=list)  # the nonempty frames, if roles are set
    phases: dict[int, str] = field(default_factory=dict)  # "ED" and "ES" by frame number, in a cine
    table: LabelTable = _NO_LABELS
    legend: LabelLegend = field(default_factory=LabelLegend)
    unit: SizeUnit | None = None  # None if millilitres suit the label map
    structures: Mapping[int, Status] = field(default_factory=dict)  # by label value, if a run judged them

    def to_rows(self) -> list[TableRow]:
        """Return one table row per frame and label, or a single blank row if there are none."""
        row, absent = self.row, dict.fromkeys(self.structures, 0)
        table: list[TableRow] = [
            {"id": row.id, "frame": frame, "label": label}
            | self._describe_label(label, count)
            | {"subject": row.subject, "phase": self.phases.get(frame, row.phase)}
            | self._describe_status(label)
            for frame, counts in enumerate(self.voxel_counts, row.frame or 1)
            for label, count in sorted((absent | counts).items())
        ]
        blank: TableRow = {"id": row.id} | dict.fromkeys(["frame", "label", "voxels", "volume_ml"], math.nan)
        return table or [blank | {"subject": row.subject, "phase": row.phase} | self._describe_status(0)]

    def _describe_label(self, label: int, count: int) -> TableRow:
        cells: TableRow = {"voxels": count, "volume_ml": count * self.voxel_ml}
        if self.unit:
            cells[self.unit.size_column] = count if self.unit.suffix == "px" else count * self.unit.voxel_size
        return cells | ({"name": self.legend.names.get(label)} if self.legend.names else {})

    def _describe_status(self, label: int) -> TableRow:
        """Return the status cells. A row is `ok` only if both its case and its structure are."""
        if not (structure := self.structures.get(label)):
            return {"status": self.status, "message": self.message}
        messages = [self.message, "" if structure.message in self.message else structure.message]
        return {
            "status": structure.status if self.status == "ok" else self.status,
            "message": "; ".join(filter(None, messages)),
            "structure_status": structure.status,
            "predicted_dice": structure.predicted_dice,
        }


def measure_rows(
    rows: Sequence[Row], roles: CardiacLabels, statuses: RunStatuses, results: RunResults, legend: LabelLegend | None
) -> list[Measurement]:
    """Measure each row's label map. A row inherits its statuses and names from the run that wrote the label map.

    `roles` are values of the first named label map; a map that numbers its segments otherwise is measured again.
    """

    def measure_row(row: Row, mapping: Mapping[int, int]) -> Measurement:
        status, message, _ = statuses.get_case_status(row)
        try:
            if status == "failed":
                raise InputError(f"segmentation failed: {message}")
            frames = [frame.replace_values(mapping) for frame in results.read_frames(row.get_labels_path(), row)]
            item = measure_frames(row, frames, roles, results.get_cine_phases(row, len(frames)))
            names = item.legend.merge(results.read_legend(row.get_labels_path())).merge(legend)
            structures = {mapping.get(key, key): value for key, value in statuses.get_structure_statuses(row).items()}
            return replace(item, status=status, message=message, legend=names, structures=structures)
        except InputError as error:
            log.error("%s: %s", row.location or row.id, error)
            return Measurement(row, "failed", str(error))

    def measure_original(row: Row) -> Measurement:
        measurement = measure_row(row, {})
        advance()
        return measurement

    with track_progress("Measuring", len(rows)) as advance:
        measurements = map_parallel(measure_original, rows, max_concurrency=_MAX_CONCURRENT_MAPS)
    if not roles.labels:
        return measurements
    mappings = match_label_names([measurement.table for measurement in measurements]).mappings
    return [
        measure_row(measurement.row, mapping) if any(old != new for old, new in mapping.items()) else measurement
        for measurement, mapping in zip(measurements, mappings)
    ]


def group_by_subject(measurements: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    subjects = defaultdict(list)
    for measurement in measurements:
        subjects[measurement.row.subject or measurement.row.id].append(measurement)
    return subjects


def measure_frames(row: Row, frames: Sequence[LabelMap], roles: CardiacLabels, phases: dict[int, str]) -> Measurement:
    """Measure the `frames` of `row`, of which `phases` names ED and ES by frame number."""
    first = frames[0]
    unit = SizeUnit.from_pixel_size(first.grid, get_pixel_size(first.grid, first.header))
    if not (first.header.has_world_coordinates or first.header.unit):
        log_once(first.name, "the header has no voxel size, so volumes assume 1 mm")
    elif len(unit.axes) == 3 and not first.header.has_slice_spacing:
        log_once(first.name, f"the header has no slice spacing, so volumes assume {first.grid.spacing[0]:.4g} mm")
    voxel_counts = [clinical.count_label_voxels(frame) for frame in frames]
    heart_frames = [
        HeartFrame(
            f"{row.id}, frame {number}" if len(frames) > 1 else row.id,
            phases.get(number) if len(frames) > 1 else row.phase,
            clinical.measure_chambers(frame, roles),
        )
        for number, (frame, counts) in enumerate(zip(frames, voxel_counts), 1)
        if roles.labels and any(counts.values())
    ]
    voxel_ml = first.grid.voxel_volume / 1000
    size_unit = unit if len(unit.axes) == 2 or unit.suffix == "um" else None
    return Measurement(
        row, "ok", "", voxel_ml, voxel_counts, heart_frames, phases, first.table, first.legend, size_unit
    )
