"""Read one target's results into its card of the report: views, structures and sizes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.analysis.clinical import count_label_voxels
from fusion_engine.analysis.size_units import SizeUnit
from fusion_engine.core.images import LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.volume import split_frames
from fusion_engine.imaging.conversion import invalidate_fill, to_channels
from fusion_engine.imaging.regridding import align_labels
from fusion_engine.io.manifest import Row
from fusion_engine.io.reading import read_volume
from fusion_engine.io.tables import parse_number
from fusion_engine.jobs.evaluation.run_inputs import read_target_volume
from fusion_engine.jobs.evaluation.run_results import RunResults
from fusion_engine.pixel_classification.pixel_size import get_pixel_size
from fusion_engine.reporting.html import EmbeddedImage, Structure, TargetCard
from fusion_engine.reporting.planes import render_planes
from fusion_engine.runtime.errors import InputError

_LARGE_LAYOUT, _SMALL_LAYOUT = (3, 224), (1, 112)  # (slice count of the acquired plane, tile side in pixels)
_UNITS = {  # by column of `measure`: the name, and the factor from that column's unit
    "volume_mm3": ("mL", 0.001),
    "volume_um3": ("µm³", 1),
    "volume_px": ("voxels", 1),
    "area_mm2": ("mm²", 1),
    "area_um2": ("µm²", 1),
    "area_px": ("pixels", 1),
}
_OBJECT_COLOR_COUNT = 23  # neighbouring objects have nearby ids, so they rarely share a colour


def fill_card(
    card: TargetCard,
    row: Row,
    results: RunResults,
    run_record: dict[str, Any],
    structure_rows: Sequence[Mapping[str, str]],
    instances_path: Path | None,
    is_large: bool,
) -> None:
    """Add the structures and the views to `card`. Raise `InputError` if a file is unreadable."""
    frames = results.read_frames(path := row.get_labels_path())
    legend = frames[0].legend.merge(results.read_legend(path))
    counts = [count_label_voxels(frame) for frame in frames]
    card.unit, voxel_size = _choose_unit(frames[0])
    # The run's judgement does not apply to labels that a person has changed.
    judged = {} if card.is_edited else {parse_number(cells.get("label")): cells for cells in structure_rows}
    for value in sorted({*counts[0], *(int(value) for value in judged if value.is_integer())}):
        cells, sizes = judged.get(value, {}), [frame_counts.get(value, 0) * voxel_size for frame_counts in counts]
        dice = parse_number(cells.get("predicted_dice"))
        judgement = None if math.isnan(dice) else dice, cells.get("status", ""), cells.get("message", "")
        card.structures.append(Structure(legend.get_name(value), legend.get_hex_color(value), sizes, *judgement))

    volumes = split_frames(read_target_volume(row, run_record))
    if len(volumes) != len(frames):
        raise InputError(f"{row.image} has {len(volumes)} frames, but its label map has {len(frames)}")
    foreground_sizes = [sum(frame_counts.values()) for frame_counts in counts]
    for index, caption in _select_frames(foreground_sizes, results.get_cine_phases(row, len(frames))).items():
        channels = to_channels(volumes[index], allow_constant=True)
        channels = channels if volumes[index].is_rgb else (invalidate_fill(channels[0]),)
        labels = frames[index]
        if instances_path and not card.is_edited:
            labels, legend = _read_objects(instances_path, index, labels), LabelLegend()
        slice_count, tile_size = _LARGE_LAYOUT if is_large else _SMALL_LAYOUT
        tile_size *= 3 if 1 in labels.grid.shape else 1  # a 2D image has one view
        views = render_planes(channels, align_labels(labels, channels[0]), legend, slice_count, tile_size)
        card.overlays[caption] = list(map(EmbeddedImage.from_view, views))


def _choose_unit(labels: LabelMap) -> tuple[str, float]:
    """Return the name of a unit that suits the sizes in `labels`, and the size of a voxel in it."""
    unit = SizeUnit.from_pixel_size(labels.grid, get_pixel_size(labels.grid, labels.header))
    name, scale = _UNITS[unit.size_column]
    return name, scale * unit.voxel_size


def _select_frames(foreground_sizes: list[int], phases: Mapping[int, str]) -> dict[int, str]:
    """Return captions by frame index: of ED and ES if known, else of the largest and the smallest foreground."""
    if phases:
        return {number - 1: f"Frame {number} ({phase})" for number, phase in phases.items()}
    indices = [foreground_sizes.index(select(foreground_sizes)) for select in (max, min)]
    return {index: f"Frame {index + 1}" if len(foreground_sizes) > 1 else "" for index in indices}


def _read_objects(path: Path, frame_index: int, labels: LabelMap) -> LabelMap:
    """Return a label map on the grid of `labels` in which touching objects have different values."""
    ids = split_frames(read_volume(path))[frame_index].values[0, 0]
    if ids.shape != labels.grid.shape:
        raise InputError(f"{path}: does not have the shape of {labels.name}")
    indices = np.where(ids > 0, ids % _OBJECT_COLOR_COUNT + 1, 0).astype(np.uint8)
    return replace(labels, indices=indices, values=np.arange(_OBJECT_COLOR_COUNT + 1))
