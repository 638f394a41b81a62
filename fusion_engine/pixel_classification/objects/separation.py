"""Separate the predicted labels of a stack into objects, with memory that does not depend on its depth."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fusion_engine.boosting.prediction.slab import Slab
from fusion_engine.core.geometry import Spacing
from fusion_engine.pixel_classification.objects.basins import build_basin_graph
from fusion_engine.pixel_classification.objects.merging import merge_basins
from fusion_engine.pixel_classification.objects.model import ObjectModel
from fusion_engine.pixel_classification.objects.spool import SliceSpool
from fusion_engine.pixel_classification.pixel_size import PixelSize, compute_resampled_shape

_ISOTROPIC = (1.0, 1.0, 1.0)
_MIN_REMOVED_OBJECTS = 5  # in minimum areas; an empty field may have less debris than this
_BAND_ROWS = 1024  # `take` converts its indices to int64, so a large slice is mapped in bands


def adapt_to_image(
    model: ObjectModel, name: str, shape: tuple[int, ...], size: PixelSize, training_size: PixelSize
) -> tuple[ObjectModel, Spacing]:
    """Return `model` in the pixels of a frame of `shape` and pixel `size`, and its spacing in units of a pixel."""
    zooms = np.divide(compute_resampled_shape(name, shape, size, training_size), shape).tolist()
    size_z, size_y, size_x = size
    finest = min(size_y, size_x) if size_y and size_x else None
    step_y, step_x = (side / finest if side and finest else 1.0 for side in (size_y, size_x))
    if model.slice_step and (training_size[0] or not size_z):
        step_z = model.slice_step * zooms[0] / zooms[2] * step_x
    else:
        step_z = size_z / finest if size_z and finest else 1.0
    min_areas = {value: area / (zooms[1] * zooms[2]) for value, area in model.min_areas.items()}
    return replace(model, boundary_width=model.boundary_width / zooms[2] * step_x, min_areas=min_areas), (
        step_z,
        step_y,
        step_x,
    )


class ObjectSeparator:
    """Takes the slabs of a stack in order, and then gives its instance ids, which are unique over all frames."""

    def __init__(
        self,
        model: ObjectModel,
        learned_values: np.ndarray,
        frame_shape: tuple[int, ...],
        spacing: Spacing,
        files: ExitStack,
        scratch: Path | None,
    ) -> None:
        self._model, self._depth, self._spacing, self._scratch = model, frame_shape[0], spacing, scratch
        self._values = np.union1d(learned_values, [0])  # by class
        self._classes_by_index = np.searchsorted(self._values, learned_values)
        self._classes = files.enter_context(SliceSpool(frame_shape[1:], np.min_scalar_type(len(self._values)), scratch))
        self._basins = files.enter_context(SliceSpool(frame_shape[1:], np.int32, scratch))
        self._ids_by_basin: list[np.ndarray] = []  # per slice
        self._object_labels: list[np.ndarray] = []  # per frame
        self._total_area = self._removed_area = 0

    def append_slab(self, slab: Slab) -> None:
        """Append consecutive slices of the learner's prediction."""
        for classes in slab.to_values(self._classes_by_index):
            self._classes.append_slice(classes)

    def separate_objects(self) -> list[np.ndarray]:
        """Separate the frames that are complete. Return for each frame the label values of its objects, by id."""
        while len(self._basins) + self._depth <= len(self._classes):
            self._separate_frame(len(self._basins))
        return self._object_labels

    @property
    def removed_fraction(self) -> float:
        """The fraction of the labelled pixels in regions under the minimum area, but for a few specks per frame."""
        return self._removed_area / max(self._total_area, 1)

    def read_ids(self, index: int) -> np.ndarray:
        """Return the uint32 instance ids of the slice frame × depth + z, after `separate_objects`."""
        basins = self._basins.read_slice(index)
        ids = basins.view(np.uint32)
        for top in range(0, len(basins), _BAND_ROWS):
            ids[top : top + _BAND_ROWS] = self._ids_by_basin[index].take(basins[top : top + _BAND_ROWS])
        return ids

    def _separate_frame(self, start: int) -> None:
        model, depth = self._model, self._depth
        graph = build_basin_graph(
            lambda z: self._classes.read_slice(start + z),
            depth,
            self._spacing,
            model.boundary_width,
            self._basins.append_slice,
            self._scratch,
        )
        values = model.get_label_values(self._values)
        min_areas = {group: model.min_areas[v] for group, v in enumerate(values.tolist()) if v in model.min_areas}
        numbers = merge_basins(graph, model.neck_ratio, min_areas)
        ids = np.where(numbers, numbers + sum(map(len, self._object_labels)), 0).astype(np.uint32)
        slice_ids = np.split(ids, np.searchsorted(graph.slices, np.arange(1, depth)))
        self._ids_by_basin += [np.insert(part, 0, 0) for part in slice_ids]
        labels = np.zeros(numbers.max(initial=0) + 1, np.int64)
        labels[numbers] = values[graph.groups]
        self._object_labels.append(labels[1:])
        self._total_area += int(graph.areas.sum())
        removed_area = int(graph.areas[numbers == 0].sum())
        if removed_area > _MIN_REMOVED_OBJECTS * max(min_areas.values(), default=0):
            self._removed_area += removed_area


@contextmanager
def open_separator(
    model: ObjectModel,
    learned_values: np.ndarray,
    frame_shape: tuple[int, ...],
    spacing: Spacing = _ISOTROPIC,
    scratch: Path | None = None,
) -> Iterator[ObjectSeparator]:
    """Yield a separator for a learner that predicts `learned_values`, with temporary files in `scratch`."""
    with ExitStack() as files:
        yield ObjectSeparator(model, learned_values, frame_shape, spacing, files, scratch)


def separate_slab(
    model: ObjectModel, learned_values: np.ndarray, slab: Slab, spacing: Spacing = _ISOTROPIC
) -> np.ndarray:
    """Return the (z, y, x) instance ids of one frame in memory."""
    with open_separator(model, learned_values, slab.label_indices.shape, spacing) as separator:
        separator.append_slab(slab)
        separator.separate_objects()
        return np.stack([separator.read_ids(z) for z in range(len(slab.label_indices))])
