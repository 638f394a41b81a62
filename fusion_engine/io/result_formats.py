"""The formats in which `segment` writes its labels."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fusion_engine.core.images import Image, LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.atomic import write_atomically
from fusion_engine.io.manifest import Row
from fusion_engine.io.reading import diagnose_read_errors
from fusion_engine.io.registry import detect_format
from fusion_engine.io.validation import UnsupportedDataError
from fusion_engine.io.writing import write_labels
from fusion_engine.runtime.errors import InputError, OutputError

if TYPE_CHECKING:
    from fusion_engine.io.formats.dicom_source import SourceSeries

# What follows the id in the name of each format's file.
RESULT_FORMATS = {
    "nifti": "_labels.nii.gz",
    "seg-nrrd": "_labels.seg.nrrd",
    "dicom-seg": "_seg.dcm",
    "rtstruct": "_rtstruct.dcm",
}
_DICOM_WRITERS = {"dicom-seg": "dicom_seg_writer", "rtstruct": "dicom_rtstruct_writer"}


def check_result_format(name: str, row: Row) -> None:
    """Raise `InputError` if the labels of the target `row` cannot be written in the format `name`. Reads no pixels."""
    if name in _DICOM_WRITERS:
        _read_source(name, row)


def write_result(
    name: str, path: Path, frames: Sequence[LabelMap], like: Image, row: Row, legend: LabelLegend | None = None
) -> None:
    """Write the labels of the target `row`, whose image is `like`, in the format `name`.

    There are `frames` for all frames of the image, or for `row.frame`. `legend` overrides their own names and colours.
    """
    legend = frames[0].legend.merge(legend)
    if name not in _DICOM_WRITERS:
        write_labels(path, [frame.with_legend(legend) for frame in frames], like)
        return
    from fusion_engine.io.formats.dicom_derived import DerivedLabels
    from fusion_engine.io.formats.dicom_source import suppress_tag_warnings

    source, frame_indices = _read_source(name, row)
    if len(frames) != len(frame_indices) or not all(source.grid.matches(frame.grid) for frame in frames):
        raise InputError(f"{row.image}: its grid or number of frames is not that of the labels for {path.name}")
    values = sorted({value for frame in frames for value in frame.values[1:].tolist()})
    voxels = np.stack([frame.to_values() for frame in frames])
    labels = DerivedLabels(source, frame_indices, voxels, values or legend.values or [1], legend)
    with write_atomically(path) as temporary_path, suppress_tag_warnings():
        try:
            importlib.import_module(f"fusion_engine.io.formats.{_DICOM_WRITERS[name]}").write_labels(
                temporary_path, labels
            )
        except UnsupportedDataError as reason:
            raise OutputError(f"{path}: {reason}") from None


def _read_source(name: str, row: Row) -> tuple["SourceSeries", Sequence[int]]:
    """Return the DICOM series of `row` and the indices of its segmented frames, if the format can refer to them."""
    from fusion_engine.io.formats.dicom_derived import check_source
    from fusion_engine.io.formats.dicom_source import read_source

    with diagnose_read_errors(row.image):
        if detect_format(row.image).name != "dicom":
            raise InputError(
                f"{row.image}: is not DICOM, but the format {name} refers to the images of a DICOM series; "
                "segment the series itself, or choose the format seg-nrrd"
            )
        source = read_source(row.image, row.series)
    check_source(source)
    frame_indices: Sequence[int] = range(source.frame_count)
    if row.frame and source.frame_count > 1:
        if row.frame > source.frame_count:
            raise InputError(f"{row.image}: has {source.frame_count} frames, so no frame {row.frame}")
        frame_indices = [row.frame - 1]
    if name == "rtstruct" and len(frame_indices) > 1:
        raise InputError(
            f"{row.image}: has {source.frame_count} frames, but an RTSTRUCT holds one; choose the format dicom-seg, "
            "or one frame in a manifest's `frame` column"
        )
    return source, frame_indices
