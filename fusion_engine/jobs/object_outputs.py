"""The outputs of `predict` for objects: the instance map, the row's part of objects.csv, and the counts."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.analysis.object_properties import ObjectProperties
from fusion_engine.analysis.size_units import SizeUnit
from fusion_engine.io.atomic import wrap_write_errors
from fusion_engine.io.manifest import Row
from fusion_engine.io.stacks import Stack
from fusion_engine.io.tables import escape_formula
from fusion_engine.io.writing import open_stack_writer
from fusion_engine.jobs.batch.joined_tables import get_part_path
from fusion_engine.pixel_classification.channels import SourceChannels
from fusion_engine.pixel_classification.model import PixelModel
from fusion_engine.pixel_classification.objects.separation import ObjectSeparator, adapt_to_image, open_separator
from fusion_engine.pixel_classification.pixel_size import get_pixel_size
from fusion_engine.pixel_classification.prediction import StackPrediction
from fusion_engine.runtime.log import log_once
from fusion_engine.runtime.pool import check_cancelled

OBJECTS_FILE = "objects.csv"
_MAX_IDS = {".bmp": 2**8 - 1, ".png": 2**16 - 1, ".pgm": 2**16 - 1}  # with more objects, a TIFF is written


def open_stack_separator(
    model: PixelModel, prediction: StackPrediction, min_area: float | None = None, scratch: Path | None = None
) -> AbstractContextManager[ObjectSeparator]:
    """Open a separator for the slabs of `prediction`. `min_area`, in the image's pixels, overrules the model's."""
    stack, shape = prediction.stack, prediction.stack.frame_grid.shape
    objects, spacing = adapt_to_image(model.objects, stack.name, shape, prediction.pixel_size, prediction.training_size)
    if min_area is not None:
        objects = replace(objects, min_areas=dict.fromkeys([1, *model.values.tolist()], min_area))
    return open_separator(objects, model.values, shape, spacing, scratch)


def write_objects(
    separator: ObjectSeparator, model: PixelModel, stack: Stack, row: Row, out: Path, extension: str
) -> dict[str, Any]:
    """Write the objects of the row's `stack` to `out`, and return the row's cells for summary.csv."""
    frame_labels = separator.separate_objects()
    labels = np.concatenate(frame_labels)
    if len(labels) > _MAX_IDS.get(extension.lower(), len(labels)):
        log_once(stack.name, f"has {len(labels):,} objects, more than {extension} can store; their ids are in a .tif")
        extension = ".tif"
    path, table_path = out / f"{row.stem}_instances{extension}", get_part_path(out, row, OBJECTS_FILE)
    grid, channel_names, first_id = stack.frame_grid, _list_channel_names(stack, row), 1
    unit = SizeUnit.from_pixel_size(grid, get_pixel_size(grid, stack.header))
    with (
        open_stack_writer(path, stack.metadata, np.uint16 if len(labels) < 2**16 else np.uint32) as write_ids,
        wrap_write_errors(table_path),
        table_path.open("w", encoding="utf-8", errors="replace", newline="") as table,
    ):
        for frame, values in enumerate(frame_labels):
            properties = ObjectProperties(first_id, len(values), grid.shape, stack.channel_count)
            for z in range(grid.shape[0]):
                check_cancelled()
                write_ids((ids := separator.read_ids(frame * grid.shape[0] + z))[None])
                if ids.any():
                    properties.add_slice(z, ids, stack.read_slices(z, z + 1, frame).channels)
            columns = {"object": np.arange(len(values)) + first_id, "label": values}
            if names := model.legend.names:
                columns["name"] = np.array([escape_formula(names.get(value)) for value in values.tolist()], object)
            if stack.frame_count > 1:
                columns["frame"] = np.full(len(values), frame + 1)
            columns |= properties.to_columns(unit, channel_names)
            csv.writer(table).writerows([["id", *columns]] * (frame == 0))
            csv.writer(table).writerows(_iter_rows(row.id, columns))
            first_id += len(values)
    object_values = [value for value in model.classes.tolist() if value]
    counts = {f"object_count_{value}": int(np.count_nonzero(labels == value)) for value in object_values}
    return {"instances": path.name, "object_count": len(labels), **(counts if len(counts) > 1 else {})}


def _iter_rows(row_id: str, columns: Mapping[str, np.ndarray]) -> Iterator[Sequence[object]]:
    """Yield the table's rows, formatted one at a time: there may be millions."""
    cells = (map("{:.7g}".format, column) if column.dtype.kind == "f" else column for column in columns.values())
    return zip(repeat(escape_formula(row_id)), *cells)


def _list_channel_names(stack: Stack, row: Row) -> list[str]:
    """Return a distinct column suffix per channel: its name, its colour or its number; none for a sole unnamed one."""
    suffixes = []
    for prefix, source in zip(["", *row.modalities], stack.sources):
        metadata, count = source.metadata, source.metadata.values.shape[1]
        names = SourceChannels.from_names(metadata.name, metadata.header.channel_names, count).names
        defaults = ["red", "green", "blue"] if metadata.is_rgb else [str(n) * (count > 1) for n in range(1, count + 1)]
        suffixes += ["_".join(filter(None, [prefix, name or default])) for name, default in zip(names, defaults)]
    return [f"{name}_{n}" if suffixes.count(name) > 1 else name for n, name in enumerate(suffixes, 1)]
