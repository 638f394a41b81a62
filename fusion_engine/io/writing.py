"""Write results atomically, in the format of their extension and with the header of their source."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusion_engine.core.colors import decode_colors, has_color_values
from fusion_engine.core.images import Image, LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.volume import SliceStream, Volume, make_placeholder_array
from fusion_engine.io.atomic import wrap_write_errors, write_atomically
from fusion_engine.io.names import AnyPath
from fusion_engine.io.registry import (
    FORMATS,
    FORMATS_BY_EXTENSION,
    detect_format,
    get_extension,
    get_format_name,
    supports_color,
)
from fusion_engine.io.validation import UnsupportedDataError
from fusion_engine.runtime.errors import OutputError, UsageError
from fusion_engine.runtime.extras import import_extra

_MAX_PALETTE_SIZE = 256


def write_labels(path: AnyPath, labels: LabelMap | Sequence[LabelMap], like: Image | LabelMap | Volume) -> None:
    """Write a label map on the grid of `like`, or several as the frames of one 4D file.

    Names and colours are kept in the formats that store them.
    """
    frames = [labels] if isinstance(labels, LabelMap) else labels
    slices = _to_slices(np.stack([frame.to_values() for frame in frames]), like)
    label_values = np.unique(np.concatenate([frame.values for frame in frames]))
    _write_slices(path, _annotate_labels(Path(path), slices, label_values, frames[0].legend, frames[0].palette))


def write_image(path: AnyPath, voxels: np.ndarray, like: Image | LabelMap | Volume) -> None:
    """Write (z, y, x) or (frame, z, y, x) voxels in their own dtype, on the grid of `like`."""
    _write_slices(path, _to_slices(voxels, like))


@contextmanager
def open_stack_writer(
    path: Path | str,
    like: Volume,
    dtype: DTypeLike,
    label_values: ArrayLike | None = None,
    names: LabelLegend | Mapping[int, str] | None = None,
    palette: np.ndarray | None = None,
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends (z, y, x) blocks. The file is written on exit, when all blocks must be there.

    For labels, pass all their possible `label_values`, with any `names` (or a whole legend) and `palette`.
    """
    path = Path(path)
    check_output_name(path)
    values = make_placeholder_array((len(like.values), 1, *like.grid.shape), dtype)
    placeholder_slice = values[0, :, 0]
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_file = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115

    def write_block(block: np.ndarray) -> None:
        with wrap_write_errors(path):
            temporary_file.write(np.ascontiguousarray(block, dtype).data)
            temporary_file.flush()

    def read_slice(index: int) -> np.ndarray:
        temporary_file.seek(index * placeholder_slice.nbytes)
        return np.frombuffer(temporary_file.read(placeholder_slice.nbytes), dtype).reshape(placeholder_slice.shape)

    try:
        yield write_block
        if temporary_file.tell() != values.nbytes:
            raise ValueError(f"{path}: expected {values.nbytes} bytes of voxels, got {temporary_file.tell()}")
        slices = SliceStream(_build_result(values, like), read_slice)
        if label_values is not None:
            legend = names if isinstance(names, LabelLegend) else LabelLegend(names or {})
            slices = _annotate_labels(path, slices, np.asarray(label_values), legend, palette)
        _write_slices(path, slices)
    finally:
        with wrap_write_errors(path):
            temporary_file.close()


def _to_slices(voxels: np.ndarray, like: Image | LabelMap | Volume) -> SliceStream:
    if voxels.shape[-3:] != like.grid.shape:
        raise ValueError(f"voxels of shape {voxels.shape} do not match the grid of {like.name}")
    dtype = np.uint8 if voxels.dtype == bool else voxels.dtype.newbyteorder("=")
    values = voxels.astype(dtype, copy=False).reshape(-1, 1, *like.grid.shape)
    return SliceStream.from_volume(_build_result(values, like))


def _build_result(values: np.ndarray, like: Image | LabelMap | Volume) -> Volume:
    """Return `values` with the geometry of `like`, but without the metadata that describe the values of `like`."""
    header = replace(
        like.header, padding_value=None, channel_names=(), segment_names=(), segment_colors=(), label_object=None
    )
    return Volume(values, like.grid, like.name, header)


def _annotate_labels(
    path: Path, slices: SliceStream, label_values: np.ndarray, legend: LabelLegend, palette: np.ndarray | None
) -> SliceStream:
    """Add the legend and the palette to label `slices`. Labels from RGB files become RGB, if `path` can store that."""
    if get_extension(path).lower() in (".seg.nrrd", ".ome.zarr"):  # viewers need an entry for each label
        legend = legend.merge(LabelLegend({}, {value: legend.get_color(value) for value in label_values.tolist()}))
    legend = legend.select(filter(None, legend.values))
    names, colors = tuple(legend.names.items()), tuple(legend.colors.items())
    header = replace(slices.metadata.header, segment_names=names, segment_colors=colors)
    metadata = replace(slices.metadata, header=header)
    if not supports_color(path):
        return replace(slices, metadata=metadata)
    if has_color_values(label_values):
        values = make_placeholder_array((len(metadata.values), 3, *metadata.grid.shape), np.uint8)
        rgb_metadata = replace(metadata, values=values, is_rgb=True)
        return SliceStream(rgb_metadata, lambda index: decode_colors(slices.read_slice(index)[0]))
    has_palette = palette is not None and label_values.max() < min(len(palette), _MAX_PALETTE_SIZE)
    return replace(slices, metadata=replace(metadata, palette=palette if has_palette else None))


def _write_slices(path: AnyPath, slices: SliceStream) -> None:
    path = Path(path)
    check_output_name(path)
    with write_atomically(path) as temporary_path:
        try:
            FORMATS_BY_EXTENSION[get_extension(path).lower()].import_module().write_slices(temporary_path, slices)
        except UnsupportedDataError as reason:
            raise OutputError(f"{path}: {reason}; write .nii.gz or .tif instead") from None


def check_output_name(path: AnyPath) -> None:
    """Reject a file name whose extension is not that of a writable, lossless format."""
    writable_extensions = [suffix for entry in FORMATS for suffix in entry.writable_extensions]
    if get_extension(Path(path)).lower() not in writable_extensions:
        raise UsageError(f"{path}: the name must end in one of {', '.join(writable_extensions)}")
    if get_format_name(Path(path)) == "ome_zarr":  # fail before the work
        import_extra("zarr", "zarr", "writing OME-Zarr")


def get_output_extension(source: Path) -> str:
    """Return the extension for a result of `source`: the same one, or that of the closest writable format."""
    image_format, suffix = detect_format(source), get_extension(source)
    return suffix if suffix.lower() in image_format.writable_extensions else image_format.output_extension
