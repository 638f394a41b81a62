"""The `info` job: describe a library, a model, an image or a manifest, as the product reads it."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from fusion_engine.core.geometry import Grid, format_direction
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.volume import SliceStream
from fusion_engine.io.archive import is_archive, read_archive_kind
from fusion_engine.io.manifest import read_manifest
from fusion_engine.io.names import resolve_dicomdir
from fusion_engine.io.reading import diagnose_read_errors, find_label_object, read_volume
from fusion_engine.io.registry import detect_format, is_image
from fusion_engine.io.validation import check_exists, list_file_errors
from fusion_engine.runtime.log import format_list

type Description = dict[str, object]  # by heading; a list is shown one item per line, and an empty value is omitted

_MAX_LISTED_IDS = 12
_MAX_LISTED_VALUES = 20  # an image with more distinct values is described by their range


def describe_file(path: Path, series: str | None = None, axes: str | None = None) -> Description:
    check_exists(path := resolve_dicomdir(path))
    if path.is_file() and is_image(path) and (label_object := find_label_object(path)):
        legend = label_object.read_legend()  # its segments may overlap, or need their image
        return {"Content": "DICOM segmentation", "Labels": _list_labels(legend.values, legend, "", {})}
    if is_image(path):
        return _describe_image(path, series, axes)
    if not is_archive(path):
        return _describe_manifest(path)
    kind, version = read_archive_kind(path)
    description = _describe_model(path) if kind == "model" else _describe_library(path)
    return {"Content": f"{kind}, format version {version}"} | description


def _describe_library(path: Path) -> Description:
    from fusion_engine.multiatlas.library_file import read_library

    library = read_library(path)
    atlases, report = library.atlases, library.report
    spacing = np.median([atlas.grid.spacing[::-1] for atlas in atlases], axis=0)
    stages = [f"{stage} {dice:.3f}" for stage, dice in report.get("stages", {}).items()]
    return {
        "Atlases": f"{len(atlases)}: {format_list([atlas.id for atlas in atlases], _MAX_LISTED_IDS)}",
        "Subjects": len({atlas.subject or atlas.id for atlas in atlases}),
        "Phases": _count_items(atlas.phase for atlas in atlases),
        "Further modalities": ", ".join(atlases[0].modalities),
        "Median voxel size": f"{_format_size(spacing)} mm",
        "Mirrored atlases": "yes" * (library.mirror_pairs is not None),
        "Settings": [f"{name} = {value}" for name, value in library.options.items()] or "the defaults",
        "Corrector": "yes" if library.corrector else "no",
        "Cross-validated Dice": "expected_dice" in report and f"{report['expected_dice']:.3f} ({', '.join(stages)})",
        "Labels": _list_labels(library.label_values[1:].tolist(), library.legend, "Dice", report.get("label_dice", {})),
    }


def _describe_model(path: Path) -> Description:
    from fusion_engine.boosting.model.model import Model
    from fusion_engine.pixel_classification.model_file import load_model

    model = load_model(path)
    learner, settings = model.learner, model.learner.settings
    has_instances = model.objects.has_boundaries
    scores = {} if has_instances else model.validation_scores  # else they are those of interior and boundary
    sizes = [f"{axis} {1000 * size:.4g} µm" for axis, size in zip("zyx", model.pixel_size) if size]
    return {
        "Method": "KernelBoost" if isinstance(learner, Model) else "U-Net",
        "Channels": ", ".join(filter(None, model.channels.names if model.channels else ())) or learner.channel_count,
        "Further modalities": ", ".join(learner.modalities),
        "Pixel size": ", ".join(reversed(sizes)) or "not calibrated, so images are not resampled",
        "Axes": model.axes,
        "Settings": [f"{name} = {getattr(settings, name)}" for name in ("step", "neighbours", "normalise", "augment")],
        "Objects": "separated, as learned from instance ids" * has_instances,
        "Labels": _list_labels(model.classes.tolist(), model.legend, "held-out IoU", scores),
    }


def _describe_image(path: Path, series: str | None, axes: str | None) -> Description:
    with diagnose_read_errors(path), ExitStack() as exit_stack:
        if (image_format := detect_format(path)).supports_axes:
            slices = exit_stack.enter_context(image_format.import_module().open_slices(path, axes, series))
        else:
            slices = SliceStream.from_volume(read_volume(path, series, axes))
        volume, (low, high, distinct) = slices.metadata, _summarize_values(slices)
    header, grid, (frame_count, channel_count, *_) = volume.header, volume.grid, volume.values.shape
    is_calibrated = header.has_world_coordinates or header.unit
    frame_count = grid.shape[0] if header.axes == "TYX" else frame_count
    spatial_count = 2 if "Z" not in header.axes else 3
    legend = LabelLegend(dict(header.segment_names))
    may_be_labels = bool(legend) or (channel_count == 1 and low >= 0 and bool(distinct))
    return {
        "Content": f"image, {image_format.name}",
        "Axes": header.axes,
        f"Size ({', '.join('xyz'[:spatial_count])})": _format_size(grid.shape[::-1][:spatial_count]),
        "Voxel size": f"{_format_size(grid.spacing[::-1][:spatial_count])} mm" if is_calibrated else "not calibrated",
        **(_describe_position(grid) if header.has_world_coordinates else {}),
        "Frames": frame_count > 1
        and f"{frame_count}" + f", {header.frame_seconds or 0:.4g} s apart" * bool(header.frame_seconds),
        "Channels": "RGB" if volume.is_rgb else ", ".join(header.channel_names) or channel_count,
        "Values": f"{volume.values.dtype.name}, from {low:g} to {high:g}",
        "Labels": may_be_labels and _list_labels(sorted({*distinct, *legend.values}), legend, "", {}),
    }


def _summarize_values(slices: SliceStream) -> tuple[float, float, list[int]]:
    """Return the range of a stack that may exceed memory, and its distinct values if they are a few integers."""
    low = high = np.nan
    distinct, may_be_labels = np.empty(0), True
    for plane in slices:
        low, high = np.fmin(low, np.fmin.reduce(plane, None)), np.fmax(high, np.fmax.reduce(plane, None))
        if may_be_labels:
            distinct = np.union1d(distinct, np.unique(plane))
            may_be_labels = len(distinct) <= _MAX_LISTED_VALUES and all(map(float.is_integer, distinct.tolist()))
    return low, high, distinct.astype(int).tolist() if may_be_labels else []


def _describe_position(grid: Grid) -> Description:
    directions = (grid.affine[:3, :3] / grid.spacing).T[::-1]
    return {
        "x, y, z point to": ", ".join(map(format_direction, directions)),
        "First voxel (LPS)": ", ".join(f"{coordinate + 0:.5g}" for coordinate in grid.affine[:3, 3]) + " mm",
    }


def _describe_manifest(path: Path) -> Description:
    rows = read_manifest(path)
    return {
        "Content": "manifest",
        "Rows": f"{len(rows)}: {format_list([row.id for row in rows], _MAX_LISTED_IDS)}",
        "Rows with labels": str(sum(row.labels is not None for row in rows)),
        "Subjects": len({row.subject for row in rows} - {None}),
        "Phases": _count_items(row.phase for row in rows),
        "Further modalities": _count_items(name for row in rows for name in row.modalities),
        "Unreadable files": [error for row in rows for error in list_file_errors(row.list_paths(True), row.location)],
    }


def _list_labels(values: Iterable[int], legend: LabelLegend, score_name: str, scores: dict) -> list[str]:
    by_value = {int(value): score for value, score in scores.items()}
    return [
        f"{value} {legend.names.get(value, '')}".strip()
        + (f" ({score_name} {by_value[value]:.3f})" if value in by_value else "")
        for value in values
    ]


def _count_items(items: Iterable[str | None]) -> str:
    return ", ".join(f"{item} ({count})" for item, count in Counter(filter(None, items)).items())


def _format_size(sides: Iterable[float]) -> str:
    return " × ".join(f"{side:.6g}" for side in sides)
