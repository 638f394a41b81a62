"""Interpret a volume as intensities, labels or a mask, and reject volumes that cannot be one."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fusion_engine.core.colors import encode_colors
from fusion_engine.core.images import Image, LabelMap
from fusion_engine.core.volume import Volume
from fusion_engine.imaging.label_checks import check_label_regions
from fusion_engine.imaging.padding import find_fill
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.log import log_once

_log = logging.getLogger(__name__)


def to_image(volume: Volume, allow_constant: bool = False) -> Image:
    """Convert a volume with one frame and one channel to an image, in which any fill is invalid."""
    channels = to_channels(volume, allow_constant)
    if len(channels) > 1:
        kind = "is in true colour" if volume.is_rgb else f"has {len(channels)} channels"
        raise InputError(
            f"{volume.name}: {kind}, but one grey image is needed here; convert it to grey, "
            "or save each channel as a file and list them in image_<name> columns"
        )
    return channels[0] if allow_constant else invalidate_fill(channels[0])


def to_channels(volume: Volume, allow_constant: bool = False) -> tuple[Image, ...]:
    """Convert a volume with one frame to one image per channel. RGB with equal components gives one image."""
    if kind := volume.header.label_object:
        raise InputError(f"{volume.name}: is not an image, but a {kind}; give it as labels")
    values = _get_single_frame(volume)
    if volume.palette is not None:
        values = np.moveaxis(volume.palette[values[0]], -1, 0)
    if (volume.is_rgb or volume.palette is not None) and is_grayscale(values):
        values = values[:1]
    if not allow_constant:
        check_intensities(volume.name, values.swapaxes(0, 1))
    images = []
    for channel in values:
        voxels, valid = to_finite_intensities(channel)
        images.append(Image(voxels, volume.grid, volume.name, valid, volume.header))
    invalid_count = sum(np.count_nonzero(~image.valid) for image in images if image.valid is not None)
    if invalid_count:
        _log.warning("%s: %d NaN or infinite voxels are ignored", volume.name, invalid_count)
    return tuple(images)


def check_intensities(name: str, slices: Iterable[np.ndarray]) -> None:
    """Reject a constant or wholly non-finite image. Its (channel, y, x) `slices` are read until a value differs."""
    first_values: dict[int, float] = {}
    for planes in slices:
        for channel, plane in enumerate(planes):
            finite = plane[np.isfinite(plane)] if plane.dtype.kind == "f" else plane
            if finite.size and (finite != first_values.setdefault(channel, finite.flat[0])).any():
                return
    if not first_values:
        raise InputError(f"{name}: every voxel is NaN or infinite")
    raise InputError(f"{name}: is constant; every voxel is {min(first_values.values()):g}")


def to_labels(volume: Volume) -> LabelMap:
    """Convert a volume to a label map, and reject one that appears to hold intensities."""
    labels = LabelMap.from_values(get_label_values(volume), volume.grid, volume.name)
    check_label_regions(labels)
    names = {value: name for value, name in volume.header.segment_names if value and name.strip()}
    colors = {value: color for value, color in volume.header.segment_colors if value}
    return replace(labels, header=volume.header, names=names, palette=volume.palette, colors=colors)


def to_mask(volume: Volume) -> np.ndarray:
    """Return the non-zero voxels, with NaN as 0, and reject an empty mask."""
    mask = np.nan_to_num(get_label_values(volume)) != 0
    if not mask.any():
        raise InputError(f"{volume.name}: the mask is empty; every voxel is 0")
    return mask


def get_label_values(volume: Volume) -> np.ndarray:
    """Return the (z, y, x) values of a volume that must have one frame, and one channel or RGB colours."""
    values = _get_single_frame(volume)
    if volume.is_rgb and not is_grayscale(values):
        if values.dtype != np.uint8:
            raise InputError(f"{volume.name}: has {values.dtype} colours; save labels as 8-bit RGB, grey or palette")
        return encode_colors(values)
    if len(values) > 1 and not volume.is_rgb:
        raise InputError(f"{volume.name}: has {len(values)} channels, but a label map has one")
    return values[0]


def is_grayscale(channels: np.ndarray) -> bool:
    """Return whether all of the (channel, ...) `channels` are equal."""
    return all(np.array_equal(channels[0], other) for other in channels[1:])


def to_finite_intensities(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return float32 voxels with NaN and infinity replaced, and the valid mask, which is None if all are finite.

    The voxels may share memory with `values`, so they must not be modified.
    """
    with np.errstate(all="ignore"):
        voxels = np.require(values, np.float32, ["C", "A", "W", "E"])
    if values.dtype.kind != "f" or (valid := np.isfinite(voxels)).all():
        return voxels, None
    voxels = np.where(valid, voxels, voxels[valid].min() if valid.any() else np.float32(0))
    _fill_isolated_voxels(voxels, valid)
    return voxels, valid


def invalidate_fill(image: Image) -> Image:
    """Mark the fill outside the field of view as invalid, and give it the lowest intensity, as NaN regions have."""
    values = image.voxels if image.valid is None else np.where(image.valid, image.voxels, np.float32("nan"))
    if (fill := find_fill(values, image.header.padding_value)) is None:
        return image
    valid = ~fill if image.valid is None else image.valid & ~fill
    if not valid.any():
        return image
    log_once(image.name, "has a constant fill outside its field of view, which is ignored", logging.INFO)
    lowest = image.voxels.min(where=valid, initial=np.inf)
    voxels = np.where(fill, lowest, np.clip(image.voxels, lowest, image.voxels.max(where=valid, initial=-np.inf)))
    return replace(image, voxels=voxels, valid=valid, fill=fill)


def _fill_isolated_voxels(voxels: np.ndarray, valid: np.ndarray) -> None:
    """Set each invalid voxel whose face neighbours are mostly valid to their mean, so that it is no outlier."""
    invalid = np.argwhere(~valid)
    total, count = np.zeros((2, len(invalid)))
    for step in np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)]):
        neighbors = tuple(np.clip(invalid + step, 0, np.array(voxels.shape) - 1).T)
        total += voxels[neighbors] * valid[neighbors]
        count += valid[neighbors]
    enclosed = count > np.count_nonzero(np.array(voxels.shape) > 1)
    voxels[tuple(invalid[enclosed].T)] = total[enclosed] / count[enclosed]


def _get_single_frame(volume: Volume) -> np.ndarray:
    if len(volume.values) > 1:
        hint = (
            "" if volume.header.has_world_coordinates else ". If an axis holds channels, name the `axes`, such as CZYX"
        )
        raise InputError(
            f"{volume.name}: is 4D ({volume.shape_text}), but one 3D frame is needed here; pick one "
            f"with a manifest's `frame` column (counting from 1), or save it as its own file{hint}"
        )
    return volume.values[0]
