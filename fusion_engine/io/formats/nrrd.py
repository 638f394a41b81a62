"""NRRD files, attached or detached, including 3D Slicer's segmentations."""

import io
import math
import re
from pathlib import Path
from typing import BinaryIO

import nrrd
import numpy as np

from fusion_engine.core.affines import list_alternative_grids, to_validated_grid
from fusion_engine.core.limits import check_shape
from fusion_engine.core.units import to_ascii_unit
from fusion_engine.core.volume import Header, SliceStream, Volume, can_be_rgb, to_tczyx
from fusion_engine.io.formats import nrrd_header
from fusion_engine.io.formats.data_files import check_data_files, list_data_files
from fusion_engine.io.formats.itk import get_itk_geometry
from fusion_engine.io.formats.nrrd_header import Fields, NrrdHeader
from fusion_engine.io.formats.segments import apply_segments, encode_segments
from fusion_engine.io.registry import strip_extension
from fusion_engine.runtime.errors import InputError

_UNSUPPORTED_VALUES = {"encoding": ("hex", "zrl", "zstd"), "type": ("block",)}


def read_volume(path: Path, follows_itk: bool = False) -> Volume:
    with path.open("rb") as file:
        source = nrrd_header.read_header(path, file)
        fields = source.fields
        stored_values = _read_values(path, source, file)
    axes = nrrd_header.parse_axes(path, fields)
    values = to_tczyx(stored_values.astype(stored_values.dtype.newbyteorder("="), copy=False), axes[::-1])
    if follows_itk:
        fields = {field: value for field, value in fields.items() if not field.endswith("units")}
    is_color = any(kind.startswith("rgb") for kind in fields.get("kinds", ()))
    is_color |= can_be_rgb(values.shape[1], values.dtype)
    itk_affine = nrrd_header.parse_affine(fields, axes)
    affine, unit = nrrd_header.convert_to_millimeters(path, fields, axes, itk_affine)
    grid = to_validated_grid(path, values.shape[2:], affine)
    frame_seconds, first_frame_seconds = nrrd_header.parse_frame_times(path, fields, axes)
    header = Header(
        axes="TZYX" if len(values) > 1 else "ZYX" if "Z" in axes else "YX",
        has_world_coordinates="space directions" in fields or "spacings" in fields,
        frame_seconds=frame_seconds,
        first_frame_seconds=first_frame_seconds,
        unit=unit,
        nrrd=None if follows_itk else source.geometry_text,
        alternative_grids=list_alternative_grids(grid.shape, [] if unit in (None, "mm") else [itk_affine]),
    )
    return apply_segments(
        Volume(values[:, :3] if is_color else values, grid, str(path), header, is_color), source.key_values
    )


def write_slices(path: Path, slices: SliceStream) -> None:
    volume = slices.read_volume()
    fields, values = _reuse_source_layout(volume) or _build_itk_layout(volume)
    nrrd.write(str(path), values, fields | {"encoding": "gzip"}, compression_level=1, index_order="C")
    header_text, _, content = path.read_bytes().partition(b"\n\n")
    # Remove the timestamp, so that equal labels give equal files.
    header_text = re.sub(rb"# on [-\d :]+\(GMT\)\.\n", b"", header_text.rstrip(b"\n") + b"\n")
    header_text += nrrd_header.encode_key_values(encode_segments(volume))
    path.write_bytes(header_text + b"\n" + content)


def list_companions(path: Path) -> list[Path]:
    with path.open("rb") as file:
        source = nrrd_header.read_header(path, file)
    value = source.fields.get("data file", f"{strip_extension(path)}.raw")
    return list_data_files(path, value, source.listed_names, source.fields["sizes"][-1])


def _read_values(path: Path, source: NrrdHeader, file: BinaryIO) -> np.ndarray:
    """Read the stored values, slowest axis first, from `file` or from the data files that the header names."""
    fields = source.fields
    sizes = fields["sizes"].tolist()
    check_shape(path, sizes)
    if len(sizes) < 2:
        raise InputError(f"{path}: has one dimension; an image needs two or three")
    for field, values in _UNSUPPORTED_VALUES.items():
        if fields.get(field) in values:
            raise InputError(f"{path}: its {field} {fields[field]!r} is unsupported; save it as raw or gzip numbers")
    if "data file" not in fields:
        return _decode_values(fields, file)
    data_paths = list_data_files(path, fields["data file"], source.listed_names, sizes[-1])
    check_data_files(path, data_paths, math.prod(sizes))
    part_fields = {field: value for field, value in fields.items() if field != "data file"}
    part_fields |= {"dimension": 1, "sizes": np.array([math.prod(sizes) // len(data_paths)])}
    parts = []
    for data_path in data_paths:
        is_compressed_later = fields["encoding"] == "raw" and data_path.suffix == ".gz"
        with data_path.open("rb") as data_file:
            parts.append(_decode_values(part_fields | ({"encoding": "gzip"} if is_compressed_later else {}), data_file))
    return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(sizes[::-1])


def _decode_values(fields: Fields, file: BinaryIO) -> np.ndarray:
    offset = file.tell()
    try:
        return nrrd.read_data(fields, file, index_order="C")
    except nrrd.NRRDError:
        if fields.get("encoding") != "raw":
            raise
    # Bytes after the last voxel are valid, but pynrrd ignores them only in a `BytesIO`.
    file.seek(offset)
    return nrrd.read_data(fields, io.BytesIO(file.read()), index_order="C")


def _reuse_source_layout(volume: Volume) -> tuple[Fields, np.ndarray] | None:
    """Return the fields and values in the space, units and axis order of a NRRD source, if they fit `volume`."""
    if not volume.header.nrrd:
        return None
    fields = nrrd_header.parse_fields(volume.header.nrrd)
    axes = nrrd_header.parse_axes(volume.name, fields)
    affine, _ = nrrd_header.convert_to_millimeters(volume.name, fields, axes, nrrd_header.parse_affine(fields, axes))
    kept_axes = [axis for axis in axes if axis in "XYZ" or (axis == "T" and len(volume.values) > 1)]
    sizes = dict(zip("TCZYX", volume.values.shape))
    if (
        math.prod(sizes[axis] for axis in kept_axes) != volume.values.size
        or (nrrd_header.has_time_direction(fields, axes) and "T" not in kept_axes)
        or not to_validated_grid(volume.name, volume.grid.shape, affine).matches(volume.grid)
    ):
        return None
    for field in set(nrrd_header.AXIS_FIELDS).intersection(fields):
        fields[field] = [fields[field][axes.index(axis)] for axis in kept_axes]
    for field in {"units", "space units"}.intersection(fields):
        fields[field] = [to_ascii_unit(text) for text in fields[field]]  # pynrrd writes ASCII only
    order = ["TCZYX".index(axis) for axis in reversed(kept_axes)]
    values = np.moveaxis(volume.values, order, range(len(order)))
    return fields, values.reshape(values.shape[: len(order)])


def _build_itk_layout(volume: Volume) -> tuple[Fields, np.ndarray]:
    """Return the fields and values as ITK writes them: in LPS millimetres, with time as a fourth spatial axis."""
    size, direction, spacing, origin = get_itk_geometry(volume)
    ndim = len(size)
    space = {"space": "left-posterior-superior"} if ndim == 3 else {"space dimension": ndim}
    fields = {**space, "space directions": (direction * spacing).T, "space origin": origin, "kinds": ["domain"] * ndim}
    if volume.header.unit:
        fields["space units"] = ["mm", "mm", "mm", "s" if volume.header.frame_seconds else ""][:ndim]
    return fields, volume.values.reshape(size[::-1])
