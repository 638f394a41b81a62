"""Write one channel as OME-Zarr: version 0.4 for a source in Zarr format 2, and otherwise 0.5."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr
from zarr.codecs import BloscCodec

from fusion_engine.core.units import get_length_mm
from fusion_engine.core.volume import SliceStream, Volume
from fusion_engine.runtime.pool import check_cancelled

_CHUNK_SIDE = 512
_MAX_CHUNK_DEPTH = 16
_MAX_BLOCK_BYTES = 2**26  # of the slices held until their chunks are written
_MAX_OVERVIEW_SIDE = 2048  # levels of half the resolution are added until a viewer can show one whole
_UNIT_NAMES = {"pm": "picometer", "Å": "angstrom", "nm": "nanometer", "µm": "micrometer", "cm": "centimeter"}
_UNIT_NAMES |= {"in": "inch", "dm": "decimeter", "ft": "foot", "m": "meter", "mm": "millimeter"}


def write_store(path: Path, slices: SliceStream) -> None:
    volume = slices.metadata
    frame_count, _, depth, height, width = volume.values.shape
    sizes = {"t": frame_count * depth} if volume.header.axes == "TYX" else {"t": frame_count, "z": depth}
    sizes = {axis: size for axis, size in sizes.items() if size > 1}
    level_count = 1 + max(0, math.ceil(math.log2(max(height, width) / _MAX_OVERVIEW_SIDE)))
    zarr_format: Literal[2, 3] = 2 if volume.header.zarr_format == 2 else 3
    attributes = _build_attributes(volume, [*sizes, "y", "x"], level_count, zarr_format)
    group = zarr.create_group(zarr.storage.LocalStore(path), zarr_format=zarr_format, attributes=attributes)

    stack_depth = sizes.get("z", 1)
    chunk_depth = min(max(1, _MAX_BLOCK_BYTES // volume.values[0, 0, 0].nbytes), _MAX_CHUNK_DEPTH, stack_depth)
    compression: dict[str, Any] = {"cname": "zstd", "clevel": 1}
    options: dict[str, Any] = {"compressors": {"id": "blosc", **compression}}
    options["chunk_key_encoding"] = {"name": "v2", "separator": "/"}
    if zarr_format == 3:
        options = {"compressors": BloscCodec(**compression), "dimension_names": [*sizes, "y", "x"]}
    levels = []
    for level in range(level_count):
        plane_shape = [math.ceil(size / 2**level) for size in (height, width)]
        chunks = [chunk_depth if axis == "z" else 1 for axis in sizes] + [min(_CHUNK_SIDE, n) for n in plane_shape]
        shape = (*sizes.values(), *plane_shape)
        levels.append(group.create_array(str(level), shape=shape, dtype=volume.values.dtype, chunks=chunks, **options))

    for frame in range(sizes.get("t", 1)):
        for start in range(0, stack_depth, chunk_depth):
            check_cancelled()
            stop = min(start + chunk_depth, stack_depth)
            block = np.concatenate([slices.read_slice(frame * stack_depth + z) for z in range(start, stop)])
            selection = tuple(frame if axis == "t" else slice(start, stop) for axis in sizes)
            for level, array in enumerate(levels):
                array[*selection, ...] = (block if "z" in sizes else block[0])[..., :: 2**level, :: 2**level]


def _build_attributes(volume: Volume, axes: list[str], level_count: int, zarr_format: int) -> dict[str, Any]:
    header = volume.header
    unit = header.unit or ("mm" if header.has_world_coordinates else None)
    scales = {axis: step / get_length_mm(unit) for axis, step in zip("zyx", volume.grid.spacing)}
    offsets = {axis: offset / get_length_mm(unit) for axis, offset in zip("xyz", volume.grid.affine[:3, 3].tolist())}
    scales["t"], offsets["t"] = header.frame_seconds or 1, header.first_frame_seconds
    units = dict.fromkeys("zyx", _UNIT_NAMES.get(unit or "")) | {"t": "second" if header.frame_seconds else None}
    if unit and not header.has_slice_spacing:
        scales["z"], units["z"] = 1, None

    def describe_level(level: int) -> dict[str, Any]:
        scale = [_round_number(scales[axis] * (2**level if axis in "yx" else 1)) for axis in axes]
        transforms = [{"type": "scale", "scale": scale}]
        if any(translation := [_round_number(offsets[axis]) for axis in axes]):
            transforms.append({"type": "translation", "translation": translation})
        return {"path": str(level), "coordinateTransformations": transforms}

    version = {"version": "0.4"} if zarr_format == 2 else {}
    multiscale = {
        "axes": [
            {"name": axis, "type": "time" if axis == "t" else "space"} | ({"unit": units[axis]} if units[axis] else {})
            for axis in axes
        ],
        "datasets": [describe_level(level) for level in range(level_count)],
    }
    attributes: dict[str, Any] = {"multiscales": [multiscale | version]}
    labels = {
        "colors": [{"label-value": value, "rgba": [*color, 255]} for value, color in header.segment_colors],
        "properties": [{"label-value": value, "name": name} for value, name in header.segment_names],
    }
    if any(labels.values()):
        attributes["image-label"] = {key: entries for key, entries in labels.items() if entries} | version
    return attributes if version else {"ome": {"version": "0.5", **attributes}}


def _round_number(number: float) -> float:
    """Remove the rounding error of the conversion to millimetres and back."""
    return float(f"{number:.12g}")
