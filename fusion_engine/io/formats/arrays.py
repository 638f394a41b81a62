"""Stream the N-dimensional array of a microscopy file as slices, reading whole chunks."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.core.affines import to_validated_grid
from fusion_engine.core.limits import MAX_STREAMED_VOXELS, check_shape
from fusion_engine.core.units import get_length_mm
from fusion_engine.core.volume import Header, SliceStream, Volume, make_placeholder_array, to_tczyx
from fusion_engine.io.formats.dimensions import resolve_axes
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.runtime.errors import InputError

UNNAMED_AXIS = "Q"  # as in tifffile
MICROMETER_HEADER = Header(unit="µm")
_MAX_BLOCK_BYTES = 2**27  # of the slices read at once; deeper chunks are decoded more than once
_CACHED_BLOCKS = 2  # consecutive slabs overlap
_MAX_TRAILING_CHANNELS = 4  # an unnamed last axis of at most this size is not x


@dataclass(frozen=True, eq=False)
class StoredArray:
    """An image as a library presents it."""

    values: Any  # has a shape and a dtype, and takes a tuple of slices
    axes: Sequence[str]  # T, C, Z, Y, X, S for colour samples, or any other name
    spacing: Mapping[str, float | None] = field(default_factory=dict)  # by axis: millimetres, or seconds for T
    origin: Mapping[str, float] = field(default_factory=dict)  # likewise
    channel_names: Sequence[str] = ()
    chunk_shape: Sequence[int] | None = None
    header: Header = field(default_factory=Header)  # its `unit` is None if the image is uncalibrated


def convert_si_steps(steps: dict[str, float]) -> dict[str, float]:
    """Convert the spatial `steps` from metres to millimetres. Time stays in seconds."""
    return {axis: step * (1 if axis == "T" else get_length_mm("m")) for axis, step in steps.items()}


def infer_axes(shape: Sequence[int]) -> str:
    """Name the axes of an array that does not: y and x are last, unless a short axis of channels follows."""
    last_axes = "YXC" if len(shape) > 2 and shape[-1] <= _MAX_TRAILING_CHANNELS else "YX"
    return last_axes.rjust(len(shape), UNNAMED_AXIS)


def build_slices(path: Path, array: StoredArray, axes_override: str | None) -> SliceStream:
    """Return the slices of `array`. A time-lapse without z has time on its z axis, as in a TIFF file."""
    shape, dtype = tuple(array.values.shape), np.dtype(array.values.dtype)
    check_shape(path, shape[::-1], MAX_STREAMED_VOXELS)
    if dtype.kind not in "buif":
        raise InputError(f"{path}: its pixels are not real numbers")
    dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")
    named_axes = _to_letters(path, array, axes_override)
    axes = resolve_axes(path, shape, named_axes, axes_override)
    stack_axes = "".join(axis for axis in "TZ" if axis in axes)
    axes = axes.replace("T", "Z") if stack_axes == "T" else axes
    used_axes, sizes = axes.replace("-", ""), dict(zip(axes, shape))
    values = to_tczyx(make_placeholder_array(tuple(sizes[axis] for axis in used_axes), dtype), used_axes)
    _, channel_count, depth, height, width = values.shape
    check_shape(path, (width, height, channel_count))

    max_depth = max(1, _MAX_BLOCK_BYTES // values[0, :, 0].nbytes)
    chunk_depth = dict(zip(axes, array.chunk_shape or ())).get("Z", 1)
    block_depth = math.ceil(chunk_depth / math.ceil(chunk_depth / max_depth))
    lock = threading.Lock()

    @lru_cache(_CACHED_BLOCKS)
    def read_block(frame: int, start: int) -> np.ndarray:
        ranges = {"T": slice(frame, frame + 1), "Z": slice(start, min(start + block_depth, depth))}
        with wrap_read_errors(path):
            block = np.asarray(array.values[tuple(ranges.get(axis, slice(None)) for axis in axes)], dtype)
        return to_tczyx(block.squeeze(tuple(index for index, axis in enumerate(axes) if axis == "-")), used_axes)[0]

    def read_slice(index: int) -> np.ndarray:
        frame, z = divmod(index, depth)
        with lock:
            return read_block(frame, z - z % block_depth)[:, z % block_depth].copy()  # a view would retain the block

    is_rgb = channel_count == 3 and ("S", "C") in zip(named_axes, axes)
    return SliceStream(_build_metadata(path, array, values, stack_axes, is_rgb), read_slice)


def _to_letters(path: Path, array: StoredArray, axes_override: str | None) -> str:
    """Return one letter per axis. An axis that the file names otherwise, such as mosaic tiles, is never taken for z."""
    letters = ""
    for name, size in zip(array.axes, array.values.shape, strict=True):
        is_known = name.upper() in (*"TCZYXS", UNNAMED_AXIS)
        if not (is_known or size == 1 or axes_override):
            raise InputError(
                f"{path}: has an axis {name!r} of size {size}, which is not time, channel, z, y or x; save each "
                "part as its own file, or name each dimension with --axes, such as ZCYX"
            )
        letters += name.upper() if is_known else UNNAMED_AXIS
    return letters


def _build_metadata(path: Path, array: StoredArray, values: np.ndarray, stack_axes: str, is_rgb: bool) -> Volume:
    steps = {axis: abs(step) for axis, step in array.spacing.items() if step and math.isfinite(step)}
    x_step = steps.get("X", 1)
    affine = np.diag([x_step, steps.get("Y", x_step), steps.get("Z", x_step), 1.0])
    affine[:3, 3] = [array.origin.get(axis, 0) for axis in "XYZ"]
    names = [str(name).strip() for name in array.channel_names]
    unit = array.header.unit if "X" in steps else None
    header = replace(
        array.header,
        axes=f"{stack_axes}YX",
        has_world_coordinates=False,
        frame_seconds=steps.get("T") if "T" in stack_axes else None,
        first_frame_seconds=array.origin.get("T", 0),
        unit=unit,
        has_slice_spacing=bool(unit) and "Z" in steps,
        channel_names=tuple(names) if len(set(names) - {""}) == len(names) == values.shape[1] else (),
    )
    return Volume(values, to_validated_grid(path, values.shape[2:], affine), str(path), header, is_rgb)
