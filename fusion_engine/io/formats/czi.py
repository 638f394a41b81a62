"""Zeiss CZI files. One scene is read into memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fusion_engine.core.limits import check_shape
from fusion_engine.core.volume import SliceStream
from fusion_engine.io.formats.arrays import MICROMETER_HEADER, StoredArray, build_slices, convert_si_steps
from fusion_engine.io.formats.dimensions import select_position
from fusion_engine.runtime.extras import import_extra


@contextmanager
def open_slices(path: Path, axes: str | None = None, series: str | None = None) -> Iterator[SliceStream]:
    yield build_slices(path, _read_array(path, series), axes)


def _read_array(path: Path, series: str | None) -> StoredArray:
    with import_extra("czifile", "microscopy", f"reading {path}").CziFile(path) as file:
        scenes = list(file.scenes.values())
        image = scenes[select_position(path, [scene.name for scene in scenes], series)]
        check_shape(path, image.shape[::-1])
        spacing = convert_si_steps(image.coord_scales)
        return StoredArray(
            image.asarray(maxworkers=1),
            image.dims,
            spacing,
            channel_names=list(image.channels),
            header=MICROMETER_HEADER,
        )
