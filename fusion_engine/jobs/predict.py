"""The `predict` job: stream each manifest row through a model, and write its label map and summary row."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.core.images import LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.label_legends import COLOR_TABLE_NAMES, write_color_table
from fusion_engine.io.manifest import Row
from fusion_engine.io.registry import get_extension, get_format_name
from fusion_engine.io.stacks import Stack, open_stack
from fusion_engine.io.writing import get_output_extension, open_stack_writer
from fusion_engine.jobs.batch.job import Outcome, Worker
from fusion_engine.jobs.batch.joined_tables import get_part_path
from fusion_engine.jobs.object_outputs import open_stack_separator, write_objects
from fusion_engine.pixel_classification.model import InputOptions, PixelModel
from fusion_engine.pixel_classification.model_file import load_model
from fusion_engine.pixel_classification.objects.separation import ObjectSeparator
from fusion_engine.pixel_classification.prediction import StackPrediction, order_modalities
from fusion_engine.runtime.errors import InputError, UsageError

_OVERLAY_SIDE = 1024  # maximum in pixels; a small image is enlarged to half of it
_OVERLAY_COLORS = 255  # the colours of objects repeat after so many ids
_MAX_REMOVED_FRACTION = 0.2  # of the labelled pixels; debris and objects cut by the border are a few per cent
FORMAT_EXTENSIONS = {"ome-zarr": ".ome.zarr", "tiff": ".tif"}


def _save_overlay(path: Path, stack: Stack, index: int, labels: np.ndarray, legend: LabelLegend) -> None:
    """Draw the contours of the (y, x) `labels` on the slice frame × depth + z of `stack`."""
    from fusion_engine.reporting.overlays import render_overlay, save_png

    frame, z = divmod(index, stack.frame_grid.shape[0])
    image = stack.read_slices(z, z + 1, frame).image
    side = int(np.clip(max(labels.shape), _OVERLAY_SIDE // 2, _OVERLAY_SIDE))
    predicted = LabelMap.from_values(labels[None], image.grid).with_legend(legend)
    save_png(path, render_overlay(image, predicted, [0], side, zoom=False))


@dataclass(frozen=True)
class PredictJob:
    """The batch job that segments each row with the model file `model`."""

    model: Path
    probabilities: bool = False
    overlay: bool = False
    options: InputOptions = field(default_factory=InputOptions)
    instances: bool = False  # separate objects even if the model has no instance training
    min_area: float | None = None  # of an object, in the image's pixels; overrules the model's
    format: str | None = None  # a key of FORMAT_EXTENSIONS; None follows the input

    def get_settings(self) -> dict[str, Any]:
        extras = {"probabilities": self.probabilities, "overlay": self.overlay}
        # Omitted at their defaults, which keeps the hash of runs that do not use them.
        optional = {"channels": self.options.channels, "ignore_pixel_size": not self.options.resample}
        optional |= {"instances": self.instances, "format": self.format}
        used: dict[str, Any] = {key: value for key, value in optional.items() if value}
        if self.min_area is not None:
            used["min_area"] = self.min_area
        return {"command": "predict", "axes": self.options.axes, **extras, **used}

    def list_inputs(self) -> list[Path]:
        return [self.model]

    def list_outputs(self, row: Row) -> list[str]:
        with suppress(InputError, OSError):  # an unreadable image fails later, in its own row only
            return [f"{row.stem}_labels{self._get_extension(row)}"]
        return [f"{row.stem}_labels{get_extension(row.image)}"]

    def load_worker(self) -> Worker:
        model = load_model(self.model)
        if self.min_area is not None and not (self.instances or model.objects.has_boundaries):
            raise UsageError("--min-area applies to objects; pass --instances too")
        return Worker(lambda rows: partial(self._predict_row, model))

    def _get_extension(self, row: Row) -> str:
        return FORMAT_EXTENSIONS[self.format] if self.format else get_output_extension(row.image)

    def _open_writers(
        self, files: ExitStack, stack: Stack, model: PixelModel, label_path: Path, stem: str
    ) -> list[Callable[[np.ndarray], None]]:
        """Open the label writer, followed by one writer per label if probabilities are requested."""
        values = model.classes
        dtype = np.min_scalar_type(values[-1])
        writers = [open_stack_writer(label_path, stack.metadata, dtype, values, model.legend, model.palette)]
        if self.probabilities:
            suffix = ".tif" if get_format_name(label_path) == "raster" else get_extension(label_path)
            paths = (label_path.with_name(f"{stem}_probability_{value}{suffix}") for value in values.tolist())
            writers += [open_stack_writer(path, stack.metadata, np.float32) for path in paths]
        return list(map(files.enter_context, writers))

    def _write_labels(
        self, model: PixelModel, prediction: StackPrediction, row: Row, path: Path, separator: ObjectSeparator | None
    ) -> np.ndarray | None:
        """Stream the labels to `path`, and the slabs to `separator`. Return the middle slice, for an overlay."""
        values, stack = model.classes, prediction.stack
        middle, middle_labels = stack.metadata.grid.shape[0] // 2, None
        with ExitStack() as files:
            write_labels, *probability_writers = self._open_writers(files, stack, model, path, row.stem)
            for slab in prediction.iter_slabs(self.probabilities):
                if separator:
                    separator.append_slab(slab)
                slab = model.objects.merge_boundaries(slab, model.values)
                write_labels(labels := slab.to_values(values))
                if slab.probabilities is not None:
                    for write, probabilities in zip(probability_writers, slab.probabilities):
                        write(probabilities)
                if self.overlay and 0 <= middle < len(labels):
                    middle_labels = labels[middle].copy()
                middle -= len(labels)
                del slab, labels  # free them before the next slab is computed
        return middle_labels

    def _predict_row(self, model: PixelModel, row: Row, out: Path) -> Outcome:
        row, extension, legend = order_modalities(row, model), self._get_extension(row), model.legend
        label_path, separator = out / f"{row.stem}_labels{extension}", None
        columns: dict[str, Any] = {"labels": label_path.name}
        with open_stack(row, self.options.axes) as stack, ExitStack() as files:
            prediction = StackPrediction(model, stack, self.options, out)
            if self.instances or model.objects.has_boundaries:
                separator = files.enter_context(open_stack_separator(model, prediction, self.min_area, out))
            overlay = self._write_labels(model, prediction, row, label_path, separator)
            if separator:
                columns |= write_objects(separator, model, stack, row, out, extension)
            if overlay is not None:
                middle = stack.metadata.grid.shape[0] // 2
                if separator:
                    ids = separator.read_ids(middle)
                    overlay, legend = (ids % _OVERLAY_COLORS + 1) * (ids > 0), LabelLegend()
                _save_overlay(out / f"{row.stem}_overlay.png", prediction.stack, middle, overlay, legend)
        for name in COLOR_TABLE_NAMES:
            write_color_table(get_part_path(out, row, name), model.legend, model.classes)
        if model.label_names:
            columns["label_names"] = json.dumps(model.label_names, ensure_ascii=False)
        if prediction.distribution_shift:
            return Outcome("suspect", f"{stack.name} is {prediction.distribution_shift}", columns)
        if separator and self.min_area is None and separator.removed_fraction > _MAX_REMOVED_FRACTION:
            message = f"{separator.removed_fraction:.0%} of the labelled pixels are in regions too small to be objects"
            return Outcome("suspect", f"{stack.name}: {message}; if they are objects, set --min-area", columns)
        return Outcome(columns=columns)
