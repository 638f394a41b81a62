"""Read OME-Zarr 0.1 to 0.5, and plain Zarr arrays, from a local directory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsort_key

from fusion_engine.core.units import get_duration_seconds, get_length_mm, parse_length_unit, parse_time_unit
from fusion_engine.core.volume import Header, SliceStream
from fusion_engine.io.formats.arrays import StoredArray, build_slices, infer_axes
from fusion_engine.io.formats.dimensions import select_position
from fusion_engine.io.registry import ZARR_METADATA_NAMES
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.extras import import_extra

_AXES_BY_TYPE = {"time": "T", "channel": "C"}


@contextmanager
def open_slices(path: Path, axes: str | None = None, series: str | None = None) -> Iterator[SliceStream]:
    """Open the full resolution of an image. `series` selects one of several, such as a plate's field "B/3/0"."""
    zarr = import_extra("zarr", "zarr", f"reading {path}")
    if not any((path / name).is_file() for name in ZARR_METADATA_NAMES):
        raise InputError(f"{path}: is not a Zarr store; expected a directory with a zarr.json or .zgroup file")
    root = zarr.open(store=zarr.storage.LocalStore(path, read_only=True), mode="r")
    images = dict(sorted(_find_images(root), key=lambda item: natsort_key(item[0])))
    names = list(images)
    image = images[names[select_position(path, names, series)]]
    yield build_slices(path, _describe_array(image) if _is_array(image) else _describe_image(path, image), axes)


def write_slices(path: Path, slices: SliceStream) -> None:
    from fusion_engine.io.formats.ome_zarr_writer import write_store  # imports zarr

    write_store(path, slices)


def _is_array(node: Any) -> bool:
    return hasattr(node, "shape")


def _get_ome_attributes(node: Any) -> Mapping[str, Any]:
    return node.attrs.get("ome", node.attrs)  # version 0.5 has this namespace


def _find_images(node: Any) -> Iterator[tuple[str, Any]]:
    """Yield the names and nodes of the multiscale images and other arrays under `node`."""
    if _is_array(node):
        if node.ndim > 1:
            yield node.path, node
    elif "multiscales" in _get_ome_attributes(node):
        yield node.path, node
    else:
        for _, member in node.members():
            yield from _find_images(member)


def _describe_array(array: Any) -> StoredArray:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS") or ()
    has_names = {"y", "x"} <= {str(name).lower() for name in names}
    axes = list(map(str, names)) if has_names else infer_axes(array.shape)
    return StoredArray(array, axes, chunk_shape=array.chunks, header=Header(zarr_format=array.metadata.zarr_format))


def _describe_image(path: Path, group: Any) -> StoredArray:
    attributes = _get_ome_attributes(group)
    multiscale = attributes["multiscales"][0]
    if "coordinateSystems" in multiscale:
        raise InputError(f"{path}: its OME-Zarr version is unsupported; save it as version 0.4 or 0.5")
    level = multiscale["datasets"][0]
    array = group[level["path"]]
    entries = [axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", "tczyx")]
    axes = [_AXES_BY_TYPE.get(entry.get("type", ""), entry["name"].upper()) for entry in entries]
    scales, offsets = np.ones(len(axes)), np.zeros(len(axes))
    for transform in (*level.get("coordinateTransformations", ()), *multiscale.get("coordinateTransformations", ())):
        if transform["type"] == "scale":
            scales, offsets = scales * transform["scale"], offsets * transform["scale"]
        elif transform["type"] == "translation":
            offsets = offsets + transform["translation"]

    unit_names = {axis: entry.get("unit") for axis, entry in zip(axes, entries)}
    units = {axis: parse_length_unit(path, unit_names.get(axis)) for axis in "XYZ"}
    factors = {axis: get_length_mm(unit or units["X"]) for axis, unit in units.items()}
    if time_unit := parse_time_unit(path, unit_names.get("T")):
        factors["T"] = get_duration_seconds(time_unit)
    spacing = {axis: scale * factors[axis] for axis, scale in zip(axes, scales.tolist()) if axis in factors}
    if units["X"] and not units["Z"] and dict(zip(axes, scales)).get("Z") == 1:  # the format requires a scale
        del spacing["Z"]
    origin = {axis: offset * factors[axis] for axis, offset in zip(axes, offsets.tolist()) if axis in factors}
    channel_names = [channel.get("label") or "" for channel in attributes.get("omero", {}).get("channels", ())]
    labels = attributes.get("image-label") or {}
    header = Header(
        unit=units["X"],
        zarr_format=group.metadata.zarr_format,
        segment_names=tuple(
            (int(entry["label-value"]), str(entry["name"])) for entry in labels.get("properties", ()) if "name" in entry
        ),
        segment_colors=tuple(
            (int(entry["label-value"]), (int(rgba[0]), int(rgba[1]), int(rgba[2])))
            for entry in labels.get("colors", ())
            if (rgba := entry.get("rgba"))
        ),
    )
    return StoredArray(array, axes, spacing, origin, channel_names, array.chunks, header)
