"""The 2D images in DICOM files, described by the tags that locate them in space and time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.tag import Tag

from fusion_engine.core.limits import MAX_ROWS, check_shape
from fusion_engine.io.formats.dicom_contrast import Contrast, read_contrast
from fusion_engine.io.formats.dicom_tags import FrameTags, get_value, to_list, to_number
from fusion_engine.io.formats.dicom_timing import Timing, read_timing
from fusion_engine.io.registry import DICOM_MAGIC, DICOM_MAGIC_OFFSET, get_format_name
from fusion_engine.runtime.errors import InputError

_FIRST_TAG_GROUPS = (b"\x02\x00", b"\x08\x00")  # of a file without the preamble
_MODALITY_TAG, _FRAME_COUNT_TAG = Tag("Modality"), Tag("NumberOfFrames")
# Objects that are not images, by modality: a word of their SOP class name, and how to describe them.
_OTHER_OBJECTS = {
    "SEG": ("Segmentation", "a DICOM SEG (segmentation); give it as labels"),
    "RTSTRUCT": ("Structure Set", "a DICOM RTSTRUCT (contours); give it as labels"),
    "RTDOSE": ("RT Dose", "a DICOM RTDOSE (dose grid); use the CT or MR series that it belongs to"),
    "SR": (" SR ", "a DICOM SR (structured report); use the image series that it describes"),
}


class NotAnImageError(InputError):
    """A valid DICOM file holds another kind of object, which the message describes."""


@dataclass(frozen=True, eq=False)
class Plane:
    """One 2D image of a DICOM file, without its pixels."""

    file: Path
    index: int  # within a multi-frame file
    is_multi_frame: bool
    instance_uid: str
    class_uid: str
    frame_of_reference: str
    study: str
    series: str
    series_number: int
    description: str
    contrast: Contrast
    timing: Timing
    shape: tuple[int, int, int]  # rows, columns, samples after any palette
    spacing: tuple[float, float]  # along a row, then along a column
    thickness: float
    orientation: np.ndarray  # (2, 3): along a row, then along a column
    position: np.ndarray | None
    rescale: tuple[float, float]
    unparsable_tags: list[str]  # of those that locate or scale the image; an error only if its series is read

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.orientation)
        return normal / np.linalg.norm(normal)


def read_planes(file: Path) -> list[Plane]:
    """Read the planes of a file, which has none unless it is DICOM. Raise `NotAnImageError` for other objects."""
    if (dataset := read_header(file)) is None:
        return []
    if modality := find_other_modality(dataset):
        raise NotAnImageError(_OTHER_OBJECTS[modality][1])
    if "Columns" not in dataset:
        has_magic, class_name = dataset.preamble is not None, _get_class_name(dataset)
        if has_magic and (not class_name or "Image Storage" in class_name):
            raise InputError(f"{file}: is truncated; it ends before its image")
        if has_magic:
            raise NotAnImageError(f"a DICOM object of the class {class_name}")
        return []
    return [_parse_plane(file, FrameTags(dataset, index), index) for index in range(count_frames(file, dataset))]


def read_header(file: Path) -> Any:
    """Read the tags before the pixels. Return None if `file` is not DICOM, and its name does not say so."""
    with file.open("rb") as stream:
        prefix = stream.read(DICOM_MAGIC_OFFSET + len(DICOM_MAGIC))
        if prefix[DICOM_MAGIC_OFFSET:] != DICOM_MAGIC and prefix[:2] not in _FIRST_TAG_GROUPS:
            if get_format_name(file) == "dicom" or (not prefix and not file.suffix):
                raise InputError(f"{file}: is not a DICOM file, or is truncated")
            return None
        stream.seek(0)
        return pydicom.dcmread(stream, stop_before_pixels=True, force=True)


def find_other_modality(dataset: Any) -> str | None:
    """Return the modality, such as SEG, if `dataset` is a known kind of object that is not an image."""
    modality, class_name = get_value(dataset, _MODALITY_TAG), _get_class_name(dataset)
    return next((name for name, (word, _) in _OTHER_OBJECTS.items() if modality == name or word in class_name), None)


def count_frames(file: Path, dataset: Any) -> int:
    """Return the number of 2D images in `dataset`, and reject one that is over the limits."""
    frame_count = int(get_value(dataset, _FRAME_COUNT_TAG) or 1)
    is_packed = dataset.get("BitsAllocated") == 1  # such frames are unpacked one at a time
    check_shape(file, [dataset.Columns, dataset.Rows, min(frame_count, 1) if is_packed else frame_count])
    if frame_count > MAX_ROWS:
        raise InputError(f"{file}: declares {frame_count:,} frames, over the limit of {MAX_ROWS:,}")
    return frame_count


def _get_class_name(dataset: Any) -> str:
    return sop_class.name if (sop_class := dataset.file_meta.get("MediaStorageSOPClassUID")) else ""


def _parse_plane(file: Path, tags: FrameTags, index: int) -> Plane:
    unparsable_tags = []

    def find_numbers(count: int, *keywords: str) -> Any:
        numbers = list(map(to_number, to_list(tags.find_value(*keywords))))
        if len(numbers) == count and None not in numbers:
            return numbers
        if numbers:
            unparsable_tags.append(keywords[0])
        return None

    position = find_numbers(3, "ImagePositionPatient")
    row_spacing, column_spacing = find_numbers(2, "PixelSpacing", "ImagerPixelSpacing") or (1.0, 1.0)
    orientation = find_numbers(6, "ImageOrientationPatient") or (1, 0, 0, 0, 1, 0)
    (slope,), (intercept,) = find_numbers(1, "RescaleSlope") or [1], find_numbers(1, "RescaleIntercept") or [0]
    is_palette = tags.find_text("PhotometricInterpretation") == "PALETTE COLOR"
    sample_count = 3 if is_palette else tags.find_value("SamplesPerPixel") or 1
    series_number = int(tags.find_number("SeriesNumber") or 0)
    frame_of_reference = tags.find_text("FrameOfReferenceUID")
    return Plane(
        file=file,
        index=index,
        is_multi_frame=tags.find_value("NumberOfFrames") is not None,
        instance_uid=tags.find_text("SOPInstanceUID"),
        class_uid=tags.find_text("SOPClassUID"),
        frame_of_reference=frame_of_reference,
        study=f"{tags.find_text('StudyInstanceUID')} {frame_of_reference}",
        series=tags.find_text("SeriesInstanceUID") or str(series_number),
        series_number=series_number,
        description=" ".join(tags.find_text("SeriesDescription").split()),
        contrast=read_contrast(tags),
        timing=read_timing(tags, index),
        shape=(tags.find_value("Rows"), tags.find_value("Columns"), sample_count),
        spacing=(column_spacing, row_spacing),
        thickness=abs(tags.find_number("SpacingBetweenSlices", "SliceThickness") or 1),
        orientation=np.array(orientation, float).reshape(2, 3),
        position=None if position is None else np.array(position),
        rescale=(slope or 1, intercept),
        unparsable_tags=unparsable_tags,
    )
