"""Read label maps that hold one id per object, of which there may be more than a label map of classes can have."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fusion_engine.core.images import LabelMap
from fusion_engine.core.limits import MAX_LABELS
from fusion_engine.core.run_length import find_runs
from fusion_engine.core.volume import Volume, select_frame, split_frames
from fusion_engine.imaging.conversion import get_label_values, to_labels
from fusion_engine.io.reading import read_volume
from fusion_engine.runtime.log import log_once


def read_instance_frames(path: Path, frame_number: int | None = None) -> list[LabelMap]:
    return [to_instances(frame) for frame in split_frames(select_frame(read_volume(path), frame_number))]


def to_instances(volume: Volume) -> LabelMap:
    """Convert one frame to ids without names. Each connected region of a binary mask is one object."""
    ids = get_label_values(volume)
    if ids.max() >= MAX_LABELS and ids.min() >= 0 and (ids.dtype.kind != "f" or (ids == np.rint(ids)).all()):
        starts, lengths = find_runs(ids.ravel())
        values, run_indices = np.unique(np.append(ids.ravel()[starts], 0).astype(np.int64), return_inverse=True)
        indices = np.repeat(run_indices[:-1].astype(np.uint32), lengths).reshape(ids.shape)
        labels = LabelMap(indices, values, volume.grid, volume.name, volume.header)
    else:
        labels = replace(to_labels(volume), names={}, colors={}, palette=None)
    if len(labels.values) != 2:
        return labels
    from scipy import ndimage

    regions, count = ndimage.label(labels.indices, np.ones((3, 3, 3)))
    if count > 1:
        log_once(volume.name, "is a binary mask, so each connected region counts as one object")
    return replace(labels, indices=regions, values=np.arange(count + 1))
