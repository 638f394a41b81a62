"""Nikon ND2 files. One position is read into memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fusion_engine.core.limits import check_shape
from fusion_engine.core.units import get_duration_seconds, get_length_mm
from fusion_engine.core.volume import SliceStream
from fusion_engine.io.formats.arrays import MICROMETER_HEADER, StoredArray, build_slices
from fusion_engine.io.formats.dimensions import select_position
from fusion_engine.runtime.extras import import_extra


@contextmanager
def open_slices(path: Path, axes: str | None = None, series: str | None = None) -> Iterator[SliceStream]:
    yield build_slices(path, _read_array(path, series), axes)


def _read_array(path: Path, series: str | None) -> StoredArray:
    with import_extra("nd2", "microscopy", f"reading {path}").ND2File(path) as file:
        loops = {loop.type: loop.parameters for loop in file.experiment}
        names = [point.name or "" for point in loops["XYPosLoop"].points] if "P" in file.sizes else [""]
        position = select_position(path, names, series)
        check_shape(path, [size for axis, size in file.sizes.items() if axis != "P"][::-1])
        values = np.array(file.asarray(position if "P" in file.sizes else None))  # it may map the open file
        channels = [] if file.is_legacy else file.metadata.channels or []
        calibrated = channels[0].volume.axesCalibrated if channels else ()
        sizes = zip("XYZ", file.voxel_size(), calibrated)
        spacing = {axis: size * get_length_mm("µm") for axis, size, is_calibrated in sizes if is_calibrated}
        if timing := loops.get("TimeLoop"):
            spacing["T"] = (timing.periodDiff.avg or timing.periodMs) * get_duration_seconds("ms")
        channel_names = [channel.channel.name for channel in channels]
        values = values[..., ::-1] if file.is_rgb else values  # stored as blue, green, red
        return StoredArray(values, list(file.sizes), spacing, channel_names=channel_names, header=MICROMETER_HEADER)
