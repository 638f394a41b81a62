"""The raw contents of an image file, before they are interpreted as intensities or labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fusion_engine.core.geometry import Grid
from fusion_engine.core.label_legend import Color
from fusion_engine.core.limits import check_shape
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import check_cancelled


@dataclass(frozen=True)
class Header:
    """The metadata needed to write a result in the format of its source. It holds no personal data."""

    axes: str = "ZYX"  # of one channel: YX, ZYX, TYX or TZYX
    has_world_coordinates: bool = True  # False for raster images and arrays
    frame_seconds: float | None = None
    unit: str | None = None  # in which a TIFF, NRRD or MetaImage file gives the spacing; grids are in millimetres
    ome: bool = False
    nifti: bytes | None = None  # a NIfTI-2 header with the geometry fields only
    nifti_version: int = 1
    padding_value: float | None = None  # the fill outside the field of view, if the file declares one
    channel_names: tuple[str, ...] = ()  # one per channel, or none
    segment_names: tuple[tuple[int, str], ...] = ()  # (label value, name) pairs of a label file
    first_frame_seconds: float = 0
    nrrd: str | None = None  # the geometry fields of a NRRD header
    alternative_grids: tuple[Grid, ...] = ()  # on which other programs place the same voxels: see `list_grid_pairs`
    has_slice_spacing: bool = True  # False if the file gives no spacing along z, so that the grid's is a placeholder
    tiff_resolution: tuple[float, float, int] | None = None  # XResolution, YResolution and ResolutionUnit
    segment_colors: tuple[tuple[int, Color], ...] = ()  # (label value, colour) pairs of a label file
    zarr_format: int | None = None  # 2 for OME-Zarr 0.4, and 3 for 0.5
    label_object: str | None = None  # the kind of a file that can only hold labels, such as "DICOM SEG"
    dicom_source: tuple[Path, str | None] | None = None  # the path and `series` from which the image was read


DEFAULT_HEADER = Header()  # for images created in memory


@dataclass(frozen=True, eq=False)
class Volume:
    """(frame, channel, z, y, x) values in the file's dtype, after any scale slope and intercept."""

    values: np.ndarray
    grid: Grid
    name: str
    header: Header = DEFAULT_HEADER
    is_rgb: bool = False  # the channels are red, green and blue
    palette: np.ndarray | None = None  # (index, RGB) colours, when the values are indices

    @property
    def shape_text(self) -> str:
        """The shape as text, x first as viewers show it."""
        frames = len(self.values)
        return "×".join(map(str, self.grid.shape[::-1] + ((frames,) if frames > 1 else ())))

    def get_frame(self, index: int) -> "Volume":
        return replace(self, values=self.values[index : index + 1])


@dataclass(frozen=True, eq=False)
class SliceStream:
    """A volume that is streamed one (channel, y, x) slice at a time, frame by frame."""

    metadata: Volume  # its values give the shape and dtype, and may be a placeholder array
    read_slice: Callable[[int], np.ndarray]  # takes frame × depth + z

    @classmethod
    def from_volume(cls, volume: Volume) -> "SliceStream":
        depth = volume.grid.shape[0]
        return cls(volume, lambda index: volume.values[index // depth, :, index % depth])

    def __len__(self) -> int:
        return len(self.metadata.values) * self.metadata.grid.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        for index in range(len(self)):
            check_cancelled()
            yield self.read_slice(index)

    def read_volume(self) -> Volume:
        """Read every slice into one volume."""
        metadata = self.metadata
        check_shape(metadata.name, metadata.values.shape[::-1])
        values = np.empty(metadata.values.shape, metadata.values.dtype)
        for index, plane in enumerate(self):
            frame, z = divmod(index, metadata.grid.shape[0])
            values[frame, :, z] = plane
        return replace(metadata, values=values)


def list_grid_pairs(
    source_grid: Grid, source_header: Header, reference_grid: Grid, reference_header: Header
) -> list[tuple[Grid, Grid]]:
    """List the (source, reference) grids to compare when matching labels to their image, the files' own first.

    A program that ignores the image's sform, SPM origin or unit saves labels on an alternative grid of the image.
    Of the source's alternatives only a sheared sform counts, as a qform cannot represent a tilted image's grid.
    """
    pairs = [(source_grid, reference_grid)]
    pairs += [(source_grid, grid) for grid in reference_header.alternative_grids if grid.shape == reference_grid.shape]
    sheared_grids = [grid for grid in source_header.alternative_grids if grid.is_sheared]
    return pairs + [(grid, reference_grid) for grid in sheared_grids if grid.shape == source_grid.shape]


def make_placeholder_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return a read-only array of `shape` and `dtype` that uses no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def can_be_rgb(channel_count: int, dtype: np.dtype) -> bool:
    """Return whether vector pixels may be RGB, which ITK stores like any other vector of three bytes."""
    return channel_count == 3 and dtype == np.uint8


def to_tczyx(values: np.ndarray, axes: str) -> np.ndarray:
    """Return a (frame, channel, z, y, x) view of `values`, whose `axes` are a subset of T, C, Z, Y and X."""
    if "TCZYX".endswith(axes):
        return values[(None,) * (5 - len(axes))]
    missing = [axis for axis in "TCZYX" if axis not in axes]
    order = [[*axes, *missing].index(axis) for axis in "TCZYX"]
    return values.reshape(values.shape + (1,) * len(missing)).transpose(order)


def split_frames(volume: Volume) -> list[Volume]:
    """Return one volume per frame."""
    if volume.header.axes == "TYX":  # stored as a stack, with time on the z axis
        grid = Grid((1, *volume.grid.shape[1:]), volume.grid.affine)
        volume = replace(volume, values=volume.values.swapaxes(0, 2), grid=grid)
    if len(volume.values) == 1:
        return [volume]
    return [volume.get_frame(index) for index in range(len(volume.values))]


def select_frame(volume: Volume, number: int | None) -> Volume:
    """Return frame `number`, counting from 1. A 3D volume, or a `number` of None, returns `volume` itself."""
    frames = split_frames(volume)
    if number is None or len(frames) == 1:
        return volume
    if number > len(frames):
        raise InputError(f"{volume.name}: has {len(frames)} frames, so no frame {number}")
    return frames[number - 1]


def broadcast_frames(volume: Volume, cine_name: str, count: int) -> list[Volume]:
    """Return one volume for each of the `count` frames of the file `cine_name`. A 3D volume is repeated."""
    frames = split_frames(volume)
    if len(frames) not in (1, count):
        raise InputError(f"{volume.name} has {len(frames)} frames, but {cine_name} has {count}")
    return frames * (count // len(frames))
