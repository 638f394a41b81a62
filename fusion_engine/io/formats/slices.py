"""A directory of raster or TIFF files, one per slice, as one stack."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.volume import SliceStream, Volume, make_placeholder_array
from fusion_engine.imaging.slice_similarity import are_slices_unrelated
from fusion_engine.io.formats.slice_names import SliceLayout, arrange_files, reject_directory
from fusion_engine.io.reading import read_volume
from fusion_engine.io.registry import (
    detect_format,
    get_format_name,
    is_slice_file,
    list_source_files,
    list_visible_files,
)
from fusion_engine.runtime.errors import InputError

_log = logging.getLogger(__name__)

_SPACING_TOLERANCE = 1e-3  # relative; absorbs the rounding of a pixel size


@contextmanager
def open_slices(directory: Path, axes: str | None = None, series: str | None = None) -> Iterator[SliceStream]:
    """Open a directory as one stack. `axes` names the axis across its files first, as in "TYX" or "ZCYX"."""
    files = list(filter(is_slice_file, list_visible_files(directory)))
    if main_file := _find_multifile_image(directory, files):
        _log.info("%s: its %d files are read as one OME-TIFF data set", directory, len(files))
        with detect_format(main_file).import_module().open_slices(main_file, axes, series) as slices:
            yield slices
        return
    # .tiff counts as .tif, and .jpeg as .jpg.
    if len(suffixes := {file.suffix.lower()[:4].replace("e", "g") for file in files}) > 1:
        reject_directory(directory, f"mixes {' and '.join(sorted(suffixes))} files")
    axes = (axes or "").upper()
    layout = arrange_files(directory, files, next((axis for axis in axes if axis in "TZ"), None))
    slice_axes = axes.replace("Z", "").replace("T", "") if "C" in axes and "C" not in layout.axes else None
    slices = _build_slices(directory, layout, slice_axes)
    if layout.is_assumed and are_slices_unrelated(slices):
        cause = "its files show unrelated images, such as wells or fields (pass --axes ZYX if they are slices)"
        reject_directory(directory, cause)
    sizes = " × ".join(f"{size} {axis}" for axis, size in zip("TCZ", layout.files.shape) if axis in layout.axes)
    _log.info("%s: its files are read as one stack (%s); list separate images in a manifest", directory, sizes)
    yield slices


def _find_multifile_image(directory: Path, files: list[Path]) -> Path | None:
    """Return a file whose OME metadata cover all `files`, if there is one. Reject files of separate positions."""
    candidate = next((file for file in files if file.suffix.lower() == ".ome"), files[0])
    if len(files) == 1 or get_format_name(candidate) != "tiff":
        return None
    images = detect_format(candidate).import_module().read_ome_images(candidate)
    if images and set(files) <= set(list_source_files(candidate)):
        return candidate
    if len({image.files[0] for image in images if image.files} & set(files)) > 1:
        reject_directory(directory, "its OME metadata describe its files as separate images (positions)")
    return None


def _build_slices(directory: Path, layout: SliceLayout, slice_axes: str | None) -> SliceStream:
    is_time_lapse = "T" in layout.axes and "Z" not in layout.axes
    files = layout.files.swapaxes(0, 2) if is_time_lapse else layout.files
    frame_count, files_per_slice, depth = files.shape
    first = read_volume(files[0, 0, 0], axes=slice_axes)
    if files_per_slice > 1:  # a palette is then the channel's display colour
        first = replace(first, is_rgb=False, palette=None, header=replace(first.header, channel_names=()))

    def read_file(path: Path) -> np.ndarray:
        volume = first if path == files[0, 0, 0] else read_volume(path, axes=slice_axes)
        _check_slice(directory, volume, first)
        if files_per_slice == 1 and not _is_same_palette(volume.palette, first.palette):
            raise InputError(f"{volume.name}: has a different palette from {first.name}")
        if files_per_slice == 1 and volume.header.channel_names != first.header.channel_names:
            reject_directory(directory, f"{path.name} has other channel names than {files[0, 0, 0].name}")
        return volume.values[0, :, 0]

    def read_slice(index: int) -> np.ndarray:
        planes = [read_file(path) for path in files[index // depth, :, index % depth]]
        return np.concatenate(planes) if files_per_slice > 1 else planes[0]

    _check_slice(directory, first, first)
    _, channel_count, _, height, width = first.values.shape
    grid = Grid((depth, height, width), first.grid.affine)
    header = replace(
        first.header,
        axes="TYX" if is_time_lapse else "TZYX" if frame_count > 1 else "ZYX",
        has_slice_spacing=bool(first.header.unit) and first.header.has_slice_spacing,
    )
    values = make_placeholder_array((frame_count, files_per_slice * channel_count, *grid.shape), first.values.dtype)
    return SliceStream(replace(first, values=values, grid=grid, name=str(directory), header=header), read_slice)


def _check_slice(directory: Path, volume: Volume, first: Volume) -> None:
    """Reject a `volume` that is not one slice with the size, dtype and pixel size of `first`."""
    if volume.grid.shape[0] * len(volume.values) > 1:
        reject_directory(directory, f"{Path(volume.name).name} is a stack ({volume.shape_text}), not one slice")
    is_calibrated = volume.header.unit and first.header.unit
    is_rescaled = is_calibrated and abs(volume.grid.spacing[2] / first.grid.spacing[2] - 1) > _SPACING_TOLERANCE
    is_same_type = (volume.values.shape, volume.values.dtype) == (first.values.shape, first.values.dtype)
    if not is_same_type or is_rescaled:
        reject_directory(directory, f"{_describe_slice(volume)}, but {_describe_slice(first)}")


def _is_same_palette(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    """Compare two palettes, ignoring the zero padding after the last index that a slice uses."""
    if first is None or second is None:
        return first is second
    return not ((first != second).any(axis=1) & first.any(axis=1) & second.any(axis=1)).any()


def _describe_slice(volume: Volume) -> str:
    _, channel_count, _, height, width = volume.values.shape
    pixel_size = f" of {volume.grid.spacing[2]:.4g} mm" if volume.header.unit else ""
    pixel_type = f"{channel_count} channel(s) of {volume.values.dtype.name}"
    return f"{Path(volume.name).name} has {width}×{height} pixels{pixel_size} with {pixel_type}"
