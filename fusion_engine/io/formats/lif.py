"""Leica LIF files. One image is read into memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fusion_engine.core.limits import check_shape
from fusion_engine.core.volume import SliceStream
from fusion_engine.io.formats.arrays import MICROMETER_HEADER, StoredArray, build_slices, convert_si_steps
from fusion_engine.io.formats.dimensions import select_position
from fusion_engine.runtime.extras import import_extra


@contextmanager
def open_slices(path: Path, axes: str | None = None, series: str | None = None) -> Iterator[SliceStream]:
    yield build_slices(path, _read_array(path, series), axes)


def _read_array(path: Path, series: str | None) -> StoredArray:
    with import_extra("liffile", "microscopy", f"reading {path}").LifFile(path) as file:
        images = list(file.images)
        image = images[select_position(path, [image.name for image in images], series)]
        check_shape(path, image.shape[::-1])
        steps = {axis: float(np.diff(values).mean()) for axis, values in image.coords.items() if axis in [*"TZYX"]}
        names = [name for index, name in enumerate(image.coords.get("C", ())) if name != f"Ch{index}"]  # the default
        return StoredArray(
            image.asarray(), image.dims, convert_si_steps(steps), channel_names=names, header=MICROMETER_HEADER
        )
