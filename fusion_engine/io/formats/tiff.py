"""TIFF images and stacks with ImageJ or OME axes and spacing, read one slice at a time."""

import logging
import math
import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from fusion_engine.core.affines import to_validated_grid
from fusion_engine.core.limits import MAX_STREAMED_VOXELS, check_shape
from fusion_engine.core.volume import Header, SliceStream, Volume, make_placeholder_array, to_tczyx
from fusion_engine.io.formats import tiff_imagej, tiff_ome
from fusion_engine.io.formats.dimensions import resolve_axes
from fusion_engine.io.formats.tiff_calibration import encode_calibration, read_calibration, read_frame_seconds
from fusion_engine.io.registry import get_extension
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.runtime.errors import InputError

_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**26  # offsets have 32 bits; the margin is for tags
_MIN_PRIVATE_TAG = 10_000  # vendors' tags have five digits; a corrupt one does not affect the pixels
_PRIVATE_TAG_PATTERN = re.compile(r"TiffTag \d{5} ")
_POSITION_AXES = "MPR"  # tifffile's names for mosaic tiles, Zeiss's positions and Micro-Manager's
_COLOR_PHOTOMETRICS = (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)


@contextmanager
def open_slices(
    path: Path, axes: str | None = None, series: str | None = None, follows_itk: bool = False
) -> Iterator[SliceStream]:
    """Open a TIFF or OME companion file. `series` selects one of several OME images, by number or name.

    With `follows_itk`, values are read as stored, and an unknown unit is no error.
    """
    with ExitStack() as exit_stack:
        with _raise_logged_errors(path):
            file, ome_images = _open_file(exit_stack, path)
            ome_image = tiff_ome.select_image(path, ome_images, series) if ome_images else None
            if ome_image:
                tiff_ome.check_files_exist(path, ome_image.files)
                if len(ome_images) > 1 or {ome_image.metadata_path, *ome_image.files} != {path}:
                    file = exit_stack.enter_context(ome_image.open_file())
            slices = _build_slices(path, file, ome_image, axes, follows_itk)
        yield slices


def read_volume(path: Path, follows_itk: bool = False) -> Volume:
    with open_slices(path, follows_itk=follows_itk) as slices:
        return slices.read_volume()


def read_ome_images(path: Path) -> list[tiff_ome.OmeImage]:
    """Read the images of the OME data set that `path` belongs to. Any other TIFF file has none."""
    with ExitStack() as exit_stack, _raise_logged_errors(path):
        return _open_file(exit_stack, path)[1]


def list_companions(path: Path) -> list[Path]:
    """List the other existing files of the multi-file OME-TIFF that `path` belongs to."""
    images = tiff_ome.filter_by_file(path, read_ome_images(path))
    files = dict.fromkeys(file for image in images for file in (image.metadata_path, *image.files))
    return [file for file in files if file != path and file.is_file()]


def write_slices(path: Path, slices: SliceStream) -> None:
    volume, header = slices.metadata, slices.metadata.header
    frame_count, _, depth, height, width = volume.values.shape
    sizes = {"T": frame_count, "Z": depth}
    if header.axes == "TYX":
        sizes = {"T": frame_count * depth}
    sizes = {axis: size for axis, size in sizes.items() if size > 1} | {"Y": height, "X": width}
    sizes |= {"S": 3} if volume.is_rgb else {}
    is_bigtiff = volume.values.nbytes > _MAX_CLASSIC_TIFF_BYTES
    # ImageJ's variant supports only uint8, uint16 and float32, and no BigTIFF.
    is_ome = header.ome or get_extension(path).lower().startswith(".ome") or is_bigtiff
    is_ome |= volume.values.dtype.char not in "BHf"
    resolution, metadata = encode_calibration(volume, is_ome)
    metadata["axes"] = "".join(sizes)
    if is_ome:
        metadata["UUID"] = "00000000-0000-0000-0000-000000000000"  # equal labels give equal files
    with tifffile.TiffWriter(path, bigtiff=is_bigtiff, imagej=not is_ome, ome=is_ome) as writer:
        writer.write(
            (np.moveaxis(plane, 0, -1) if volume.is_rgb else plane[0] for plane in slices),
            shape=tuple(sizes.values()),
            dtype=volume.values.dtype,
            photometric="rgb" if volume.is_rgb else "minisblack",
            resolution=resolution[:2],
            resolutionunit=resolution[2],
            compression="zlib",
            compressionargs={"level": 1},
            metadata=metadata,
            maxworkers=1,
        )


def _open_file(exit_stack: ExitStack, path: Path) -> tuple[Any, list[tiff_ome.OmeImage]]:
    """Return the open TIFF file, or None for a companion file, and the images in its OME metadata."""
    if tiff_ome.is_companion(path):
        return None, tiff_ome.read_images(path, path.read_bytes())
    file = exit_stack.enter_context(tifffile.TiffFile(path))
    _check_tags(file)
    return file, tiff_ome.read_images(path, xml) if (xml := file.ome_metadata) else []


def _build_slices(
    path: Path, file: Any, ome_image: tiff_ome.OmeImage | None, axes_override: str | None, follows_itk: bool
) -> SliceStream:
    pages, shape, named_axes = _find_main_series(path, file)
    keyframe = file.series[0].keyframe
    check_shape(path, shape[::-1], MAX_STREAMED_VOXELS)
    check_shape(path, keyframe.shape[::-1])
    if keyframe.dtype is None or keyframe.dtype.kind not in "buif":
        raise InputError(f"{path}: its pixels are not real numbers")
    axes = resolve_axes(path, shape, named_axes, axes_override)
    channel_count, is_color = None, False
    if "S" in named_axes and axes[named_axes.index("S")] == "C":
        channel_count = keyframe.samplesperpixel - _has_alpha(keyframe)
        is_color = channel_count == 3 and keyframe.photometric in _COLOR_PHOTOMETRICS
    shape = tuple(size for size, axis in zip(shape, axes) if axis != "-")
    axes = axes.replace("-", "")
    is_time_lapse = "T" in axes and "Z" not in axes
    axes = axes.replace("T", "Z") if is_time_lapse else axes

    imagej_metadata = file.imagej_metadata if file.is_imagej and not (ome_image or follows_itk) else {}
    dtype = np.dtype(np.uint8) if keyframe.dtype == bool else keyframe.dtype
    rescale = tiff_imagej.read_rescale(imagej_metadata, dtype)
    values = to_tczyx(make_placeholder_array(shape, rescale.dtype), axes)[:, :channel_count]
    read_slice = _make_slice_reader(path, file, pages, shape, axes)

    calibration = read_calibration(path, file, keyframe, ome_image, is_strict=not follows_itk)
    grid = to_validated_grid(path, values.shape[2:], np.diag([*calibration.spacing, 1]))
    stack_axes = "T" if is_time_lapse else "".join(axis for axis in "TZ" if axis in axes)
    names = [name.strip() for name in _read_channel_names(file, ome_image, shape, axes)]
    header = Header(
        axes=f"{stack_axes}YX",
        has_world_coordinates=False,
        frame_seconds=read_frame_seconds(path, file, ome_image, is_strict="T" in stack_axes and not follows_itk),
        unit=calibration.unit,
        ome=file.is_ome,
        has_slice_spacing=calibration.has_slice_spacing,
        tiff_resolution=calibration.resolution,
        channel_names=tuple(names) if len(set(names) - {""}) == len(names) == values.shape[1] else (),
    )
    volume = Volume(values, grid, str(path), header, is_color, _read_palette(file, keyframe))
    return SliceStream(volume, lambda index: rescale.apply(read_slice(index)[:channel_count]))


def _read_channel_names(file: Any, ome_image: tiff_ome.OmeImage | None, shape: tuple[int, ...], axes: str) -> list[str]:
    if ome_image:
        return ome_image.channel_names
    if file.is_lsm:
        return (file.lsm_metadata.get("ChannelColors") or {}).get("ColorNames", [])
    return tiff_imagej.read_channel_names(file.imagej_metadata or {}, shape, axes)


def _check_tags(file: Any) -> None:
    """Reject a file whose first page lists a standard tag that tifffile could not read and silently dropped.

    OME metadata are at the end of the file. Without them, a truncated file would be read with wrong axes and spacing.
    """
    page, layout, handle = file.pages.first, file.tiff, file.filehandle
    handle.seek(page.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    tag_format = f"{file.byteorder}H{layout.tagsize - 2}x"  # the code, then bytes to skip
    for (code,) in struct.iter_unpack(tag_format, handle.read(tag_count * layout.tagsize)):
        if code < _MIN_PRIVATE_TAG and code not in page.tags:
            raise ValueError(f"TIFF tag {code} is unreadable")


def _make_slice_reader(
    path: Path, file: Any, pages: Any, shape: tuple[int, ...], axes: str
) -> Callable[[int], np.ndarray]:
    """Return a thread-safe function that maps a slice index to its (channel, y, x) values."""
    depth = dict(zip(axes, shape)).get("Z", 1)
    # The leading dimensions index the pages, and the others index within a page.
    page_ndim = next(ndim for ndim in range(len(shape) + 1) if math.prod(shape[:ndim]) >= len(pages))
    page_numbers = np.arange(len(pages)).reshape(shape[:page_ndim])
    lock = threading.Lock()

    def read_slice(index: int) -> np.ndarray:
        position = dict(zip("TZ", divmod(index, depth)))
        selection = tuple(position.get(axis, slice(None)) for axis in axes)
        numbers = np.asarray(page_numbers[selection[:page_ndim]])
        with lock, _raise_logged_errors(path):
            page_values = [_read_page(path, file, pages, number) for number in numbers.flat]
        planes = np.stack(page_values) if len(page_values) > 1 else page_values[0]
        planes = planes.reshape(numbers.shape + shape[page_ndim:])[..., *selection[page_ndim:]]
        slice_axes = "".join(axis for axis in axes if axis not in "TZ")
        return to_tczyx(planes, slice_axes)[0, :, 0]

    return read_slice


def _find_main_series(path: Path, file: Any) -> tuple[Any, tuple[int, ...], str]:
    """Return the pages, shape and axes of the main image, ignoring previews and reduced-resolution copies."""
    series = file.series[0]
    other_series = [other for other in file.series[1:] if not other.keyframe.is_reduced]
    position_count = math.prod(size for size, axis in zip(series.shape, series.axes) if axis in _POSITION_AXES)
    if position_count > 1 and series.kind in ("lsm", "mmstack", "ndtiff", "ome"):
        raise InputError(f"{path}: contains {position_count} positions or tiles; save each as its own file")
    if other_series and series.kind in ("generic", "shaped"):  # appended a page at a time
        if any(len(other) > 1 or other.shape != series.shape for other in [series, *other_series]):
            shapes = ", ".join(sorted({str(other.shape) for other in [series, *other_series]}))
            raise InputError(f"{path}: its pages differ in size or type: {shapes}")
        pages = [part[0] for part in [series, *other_series]]
        return pages, (len(pages), *series.shape), "I" + series.axes
    axes = series.axes
    if series.kind == "shaped" and "axes" not in file.shaped_metadata[0]:
        axes = axes.replace("SYX", "QYX")  # tifffile saves any three or four slices as colours
    if series.is_truncated:  # ImageJ saves files over 4 GB as one page followed by all pixels
        return range(series.size // series.keyframe.size), series.shape, axes
    return series, series.shape, axes


def _read_page(path: Path, file: Any, pages: Any, number: np.integer) -> np.ndarray:
    if isinstance(pages, range):
        keyframe = file.series[0].keyframe
        offset = file.series[0].dataoffset + int(number) * keyframe.nbytes
        return file.filehandle.read_array(file.byteorder + keyframe.dtype.char, keyframe.size, offset)
    page = pages[int(number)]
    if page is None:
        raise InputError(f"{path}: page {number + 1} is missing")
    return _decode_page(page)


def _decode_page(page: Any) -> np.ndarray:
    """Decode `page`, reopening its file if necessary: tifffile closes the other files of a multi-file OME-TIFF."""
    handle = page.parent.filehandle
    if not handle.closed:
        return page.asarray(maxworkers=1)
    handle.open()
    with handle:
        return page.asarray(maxworkers=1)


def _has_alpha(page: Any) -> bool:
    """Return whether the last sample is constant alpha. One that varies is a channel, whatever its tag says."""
    if not any(page.extrasamples):
        return False
    last_sample = _decode_page(page).take(-1, page.axes.index("S"))
    return bool(last_sample.min() == last_sample.max())


def _read_palette(file: Any, page: Any) -> np.ndarray | None:
    is_display_lut = file.is_imagej or file.is_ome or file.is_lsm  # the stored values are intensities
    if is_display_lut or page.photometric != tifffile.PHOTOMETRIC.PALETTE or page.colormap is None:
        return None
    return (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)


class _ErrorCollector(logging.Handler):
    """A log handler that collects the errors of the thread that created it."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.thread, self.messages = threading.get_ident(), list[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread:
            self.messages.append(record.getMessage())


@contextmanager
def _raise_logged_errors(path: Path) -> Iterator[None]:
    """Raise the errors that tifffile only logs: for a truncated stack, it returns the pages that it could read."""
    logger, collector = logging.getLogger("tifffile"), _ErrorCollector()
    logger.addHandler(collector)
    try:
        with wrap_read_errors(path):
            yield
            for message in collector.messages:
                if not _PRIVATE_TAG_PATTERN.search(message):
                    raise ValueError(message.rpartition("> ")[2])
    finally:
        logger.removeHandler(collector)
