"""A DICOM directory or file, classic or enhanced, as one volume or cine."""

from pathlib import Path

import numpy as np

from fusion_engine.core.limits import check_shape
from fusion_engine.core.volume import Header, Volume
from fusion_engine.io.formats.dicom_labels import find_label_object
from fusion_engine.io.formats.dicom_pixels import read_pixels
from fusion_engine.io.formats.dicom_planes import NotAnImageError, Plane
from fusion_engine.io.formats.dicom_source import read_source, suppress_tag_warnings
from fusion_engine.io.formats.dicom_timing import compute_frame_seconds
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.runtime.pool import check_cancelled


def read_volume(path: Path, series: str | None = None) -> Volume:
    """Read the stack `series` or, if `path` has no images, its SEG or RTSTRUCT object."""
    try:
        source = read_source(path, series)
    except NotAnImageError:
        if label_object := find_label_object(path):
            return label_object.read_volume()
        raise
    with suppress_tag_warnings():
        values, padding_value = _read_values(path, source.slices)
    header = Header(
        axes="TZYX" if len(values) > 1 else "ZYX",
        has_world_coordinates=source.slices[0][0].position is not None,
        frame_seconds=compute_frame_seconds([plane.timing for plane in source.slices[0]], source.stack.is_gated),
        padding_value=padding_value,
        dicom_source=(path.absolute(), series),
    )
    return Volume(values, source.grid, str(path), header, is_rgb=values.shape[1] == 3)


def _read_values(path: Path, slices: list[list[Plane]]) -> tuple[np.ndarray, float | None]:
    """Read the rescaled (frame, channel, z, y, x) values and their padding value, opening each file once."""
    rows, columns, samples = shape = slices[0][0].shape
    check_shape(path, (columns, rows, len(slices), len(slices[0]), samples))
    values = np.empty((len(slices[0]), samples, len(slices), rows, columns), np.float32)
    planes_by_file: dict[Path, list[tuple[int, int, Plane]]] = {}
    for z, frames in enumerate(slices):
        for frame, plane in enumerate(frames):
            planes_by_file.setdefault(plane.file, []).append((frame, z, plane))
    padding_values: dict[tuple[int, int], float] = {}
    for file, entries in planes_by_file.items():
        check_cancelled()
        with wrap_read_errors(file):
            pixels = read_pixels(file, shape)
            for frame, z, plane in entries:
                _rescale(np.moveaxis(pixels.values[plane.index], -1, 0), plane, values[frame, :, z])
                if pixels.padding_value is not None:
                    stored = np.array([pixels.padding_value], np.result_type(pixels.values, 0.0))
                    padding_values[frame, z] = _rescale(stored, plane, np.empty(1, np.float32)).item()
    return values, _unify_padding(values, padding_values)


def _rescale(stored: np.ndarray, plane: Plane, out: np.ndarray) -> np.ndarray:
    slope, intercept = plane.rescale
    out[:] = stored if slope == 1 else stored * float(slope)
    if intercept:
        out += intercept
    return out


def _unify_padding(values: np.ndarray, padding_values: dict[tuple[int, int], float]) -> float | None:
    """Give the padding one value in place, and return it: that of each (frame, z) plane depends on its rescale."""
    if not padding_values:
        return None
    common_value = max(padding_values.values(), key=abs)  # the least likely to be an intensity of another plane
    for (frame, z), value in padding_values.items():
        if value != common_value:
            plane_values = values[frame, :, z]
            plane_values[plane_values == value] = common_value
    return common_value
