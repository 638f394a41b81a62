"""Convert the images of Python callers: paths, NumPy arrays, and SimpleITK, nibabel and ANTsPy images.

No library is imported to recognise its images: a caller who has such an image has already imported it.
"""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from io import BytesIO
from os import PathLike
from typing import Any

import numpy as np

from fusion_engine.core.affines import RAS_TO_LPS, to_validated_grid
from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap
from fusion_engine.core.limits import check_shape
from fusion_engine.core.volume import Header, Volume, can_be_rgb, to_tczyx
from fusion_engine.imaging.conversion import to_image, to_labels
from fusion_engine.imaging.regridding import align_labels
from fusion_engine.io.formats import nifti_header
from fusion_engine.io.formats.itk import build_itk_volume, get_itk_geometry
from fusion_engine.io.formats.segments import apply_segments
from fusion_engine.io.reading import read_label_volume, read_volume
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.runtime.errors import InputError, UsageError


def convert_to_image(source: Any, spacing: Sequence[float] | None = None, name: str = "image") -> Image:
    """Convert `source` to an image. `spacing` applies to arrays only, in their axis order."""
    return source if isinstance(source, Image) else to_image(convert_to_volume(source, spacing, name))


def convert_to_labels(source: Any, like: Image, name: str = "labels") -> LabelMap:
    """Convert `source` to a label map on the grid of `like`."""
    if isinstance(source, str | PathLike):
        source = to_labels(read_label_volume(source, like))
    labels = source if isinstance(source, LabelMap) else to_labels(convert_to_volume(source, name=name))
    return align_labels(labels, like)


def convert_to_volume(
    source: Any,
    spacing: Sequence[float] | None = None,
    name: str = "image",
    axes: str | None = None,
    follows_itk: bool = False,
) -> Volume:
    """Convert `source` to a volume, without validating intensities or labels.

    An array has the axes (y, x), (z, y, x) or (t, z, y, x), unless `axes` names them.
    `follows_itk` applies to paths, as in `read_volume`.
    """
    if isinstance(source, str | PathLike):
        return read_volume(source, axes=axes, follows_itk=follows_itk)
    if _is_instance(source, "SimpleITK", "Image"):
        volume = _from_simpleitk(source, name)
    elif _is_instance(source, "nibabel.spatialimages", "SpatialImage"):
        volume = _from_nibabel(source, name)
    elif _is_instance(source, "ants", "ANTsImage"):
        volume = _from_ants(source, name)
    elif hasattr(source, "__array__"):
        volume = _from_array(np.asarray(source), spacing, name, axes)
    else:
        raise InputError(
            f"{name}: is a {type(source).__name__}; give a path, a NumPy array, or a SimpleITK, nibabel or ANTsPy image"
        )
    if volume.values.dtype.kind not in "buif":
        raise InputError(f"{name}: has {volume.values.dtype} values, not real numbers")
    check_shape(name, volume.values.shape[::-1])
    return volume


def convert_to_source_type(source: Any, array: np.ndarray, like: Image) -> Any:
    """Convert a (z, y, x) or (frame, z, y, x) result to the type of `source`.

    `like` is the image that was read from `source`. A path gives a SimpleITK image.
    """
    frames = array.reshape(-1, *like.grid.shape)
    if frames.dtype == bool:
        frames = frames.astype(np.uint8)
    if isinstance(source, str | PathLike) or _is_instance(source, "SimpleITK", "Image"):
        return _to_simpleitk(source, Volume(frames[:, None], like.grid, like.name, like.header))
    if _is_instance(source, "nibabel.spatialimages", "SpatialImage"):
        return _to_nibabel(source, _restore_shape(frames, source.shape[::-1]).T)
    if _is_instance(source, "ants", "ANTsImage"):
        return _to_ants(source, _restore_shape(frames, source.shape[::-1]).T)
    return array if isinstance(source, Image) else _restore_shape(frames, np.shape(source))


def _is_instance(source: object, module: str, class_name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(module), class_name, ()))


def _restore_shape(frames: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Reshape `frames` to the source's `shape`, or drop leading unit axes if the source had extra channels."""
    if frames.size == math.prod(shape):
        return frames.reshape(shape)
    return frames.squeeze(tuple(axis for axis in (0, 1) if frames.shape[axis] == 1))


def _from_array(array: np.ndarray, spacing: Sequence[float] | None, name: str, axes: str | None) -> Volume:
    axes = (axes or "TZYX"[-array.ndim :]).upper()
    if not 2 <= array.ndim == len(axes) == len(set(axes).intersection("TCZYX")):
        raise InputError(f"{name}: has the shape {array.shape}; an image is (y, x) or (z, y, x)")
    check_shape(name, array.shape)
    spatial_ndim = len(axes.replace("T", "").replace("C", ""))
    axis_spacings = [1.0] * spatial_ndim if spacing is None else np.array(spacing, float).ravel().tolist()
    if len(axis_spacings) != spatial_ndim or not all(0 < step < np.inf for step in axis_spacings):
        raise UsageError(
            f"spacing {spacing} must be {spatial_ndim} positive numbers, in the order of the axes of {name}"
        )
    values = to_tczyx(array, axes)
    grid, header = _build_array_geometry(values.shape[2:], axes, tuple(axis_spacings))
    return Volume(values, grid, name, header)


@lru_cache(4)  # the atlases of one call share their geometry
def _build_array_geometry(shape: tuple[int, ...], axes: str, spacing: tuple[float, ...]) -> tuple[Grid, Header]:
    axis_spacings = dict(zip((axis for axis in axes if axis in "ZYX"), spacing))
    grid = to_validated_grid("the array", shape, np.diag([*(axis_spacings.get(axis, 1) for axis in "XYZ"), 1]))
    return grid, Header("".join(axis for axis in "TZYX" if axis in axes), has_world_coordinates=False)


def _from_simpleitk(image: Any, name: str) -> Volume:
    stored_values = sys.modules["SimpleITK"].GetArrayFromImage(image).reshape(*image.GetSize()[::-1], -1)
    volume = build_itk_volume(name, stored_values, image.GetDirection(), image.GetSpacing(), image.GetOrigin())
    keys = [key for key in image.GetMetaDataKeys() if key.lower().startswith("segment")]
    with wrap_read_errors(name):
        return apply_segments(volume, {key: image.GetMetaData(key) for key in keys})


def _to_simpleitk(source: Any, result: Volume) -> Any:
    import SimpleITK as sitk

    size, direction, spacing, origin = get_itk_geometry(result)
    image = sitk.GetImageFromArray(result.values.reshape(size[::-1]), isVector=False)
    if isinstance(source, sitk.Image) and source.GetSize() == image.GetSize():
        image.CopyInformation(source)  # avoids rounding
    else:
        image.SetDirection(direction.ravel().tolist())
        image.SetSpacing(spacing.tolist())
        image.SetOrigin(origin.tolist())
    return image


def _from_nibabel(image: Any, name: str) -> Volume:
    with wrap_read_errors(name):
        stored_values = np.asarray(image.dataobj)
    if not 2 <= stored_values.ndim <= 5:
        raise InputError(f"{name}: has the shape {stored_values.shape}; an image has two or three axes")
    axes = "TZYX"[-min(stored_values.ndim, 4) :]
    if is_color := stored_values.dtype.names in (("R", "G", "B"), ("R", "G", "B", "A")):
        values = np.concatenate([to_tczyx(stored_values[band], axes[::-1]) for band in "RGB"], axis=1)
    else:
        values = to_tczyx(stored_values, "XYZTC"[: stored_values.ndim])
        is_color = can_be_rgb(values.shape[1], values.dtype)
    if "sform_code" not in image.header:
        grid = to_validated_grid(name, values.shape[2:], RAS_TO_LPS @ image.affine)
        return Volume(values, grid, name, Header(axes), is_color)
    # Use the header that saving would write, so that the image has the same geometry as its file.
    saved_header = type(image)(stored_values, image.affine, image.header).header
    fields, version = nifti_header.read_header(name, BytesIO(saved_header.binaryblock))
    nifti_header.check_length_unit(name, fields)
    grid, header = nifti_header.build_geometry(name, fields, version, values.shape[2:], axes)
    return Volume(values, grid, name, header, is_color)


def _to_nibabel(source: Any, values: np.ndarray) -> Any:
    header = source.header.copy()
    if "sform_code" in header:
        header.extensions.clear()
        header["cal_min"] = header["cal_max"] = 0
        header["descrip"] = header["aux_file"] = b""
    elif values.dtype.kind == "u" and values.itemsize > 1:
        values = values.astype(np.int32)  # MGH and Analyze have no wide unsigned types
    header.set_data_dtype(values.dtype)
    return type(source)(values, source.affine, header)


def _from_ants(image: Any, name: str) -> Volume:
    stored_values = image.numpy()
    stored_values = stored_values.reshape(*stored_values.shape[: image.dimension], -1)  # (x, y, z, frame, channel)
    itk_values = stored_values.transpose(*reversed(range(image.dimension)), -1)
    return build_itk_volume(name, itk_values, image.direction, image.spacing, image.origin)


def _to_ants(source: Any, values: np.ndarray) -> Any:
    if values.dtype.kind == "f":
        values = values.astype(np.float32)
    elif values.max() > np.iinfo(np.uint32).max:
        raise InputError("an ANTsPy image cannot store label values over 2^32 - 1")
    elif values.dtype != np.uint8:
        values = values.astype(np.uint32)
    return sys.modules["ants"].from_numpy(values, source.origin, source.spacing, source.direction)
