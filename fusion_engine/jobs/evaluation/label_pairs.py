"""Load the truth, prediction and mask of one row, on one grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusion_engine.core.images import LabelMap
from fusion_engine.core.volume import Volume, broadcast_frames, select_frame, split_frames
from fusion_engine.imaging.conversion import to_labels, to_mask
from fusion_engine.imaging.regridding import GriddedData, align_labels, can_embed, embed_in_grid
from fusion_engine.io.manifest import Row
from fusion_engine.io.reading import read_label_frames, read_label_volume, read_volume
from fusion_engine.jobs.evaluation.instance_maps import read_instance_frames, to_instances
from fusion_engine.jobs.evaluation.predictions import PredictionFinder
from fusion_engine.runtime.errors import InputError


@dataclass(frozen=True)
class LabelPair:
    """The frames of one row. A nonempty `message` says why the prediction is unusable; it is then empty."""

    truth: list[LabelMap]
    predicted: list[LabelMap]
    masks: Sequence[np.ndarray | None]
    message: str = ""


def load_label_pair(row: Row, finder: PredictionFinder, instances: bool = False) -> LabelPair:
    """Load the row's files, as instance ids if `instances` is set. Raise `InputError` for a bad truth or mask."""
    path = row.get_labels_path()
    truth: Sequence[LabelMap]
    if instances:
        truth = read_instance_frames(path, row.frame)
    else:
        truth = read_label_frames(path, row.frame, row.image, row.series, row.annotated_labels)
    mask = select_frame(read_label_volume(row.mask, truth[0], is_mask=True), row.frame) if row.mask else None
    masks = broadcast_frames(mask, truth[0].name, len(truth)) if mask else []
    try:
        predicted, message = finder.read_frames(row, len(truth)), ""
        reference = _select_grid(row, [truth[0], predicted[0], *masks[:1]])
        predicted = [align_labels(frame, reference) for frame in predicted]
    except InputError as error:
        reference, message = _select_grid(row, [truth[0], *masks[:1]]), str(error)
        empty = LabelMap.from_values(np.zeros(reference.grid.shape, np.uint8), reference.grid)
        predicted = [replace(empty, names=truth[0].names)] * len(truth)
    return _align_pair(truth, predicted, masks, reference, message)


def to_label_pair(predicted: Volume, truth: Volume, mask: Volume | None, instances: bool = False) -> LabelPair:
    """Convert volumes in memory. Raise `InputError` if any is unusable."""
    convert = to_instances if instances else to_labels
    true_frames, predicted_frames = ([*map(convert, split_frames(volume))] for volume in (truth, predicted))
    if len(predicted_frames) != len(true_frames):
        raise InputError(
            f"{predicted.name} has {len(predicted_frames)} frames, but {truth.name} has {len(true_frames)}"
        )
    masks = broadcast_frames(mask, truth.name, len(true_frames)) if mask else []
    reference = _select_grid(None, [true_frames[0], predicted_frames[0], *masks[:1]])
    return _align_pair(true_frames, [align_labels(frame, reference) for frame in predicted_frames], masks, reference)


def _align_pair(
    truth: Sequence[LabelMap], predicted: list[LabelMap], masks: list[Volume], reference: GriddedData, message: str = ""
) -> LabelPair:
    """Bring `truth` and `masks` onto the grid of `reference`, on which `predicted` already is."""
    return LabelPair(
        [align_labels(frame, reference) for frame in truth],
        predicted,
        [embed_in_grid(to_mask(mask), mask, reference) for mask in masks] if masks else [None] * len(truth),
        message,
    )


def _select_grid(row: Row | None, parts: Sequence[GriddedData]) -> GriddedData:
    """Return the part whose grid holds all `parts`, or else the row's image if that does, or else the first part.

    3D Slicer crops each segmentation to its own bounding box.
    """
    largest = max(parts, key=lambda part: math.prod(part.grid.shape))
    if all(can_embed(part, largest) for part in parts):
        return largest
    if row and row.image != row.labels and row.image.exists():
        image = split_frames(read_volume(row.image, row.series))[0]
        if all(can_embed(part, image) for part in parts):
            return image
    return parts[0]
