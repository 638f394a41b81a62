"""Read the contours of a DICOM RT Structure Set as labels."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fusion_engine.core.volume import Volume
from fusion_engine.imaging.contours import fill_polygons
from fusion_engine.io.formats.dicom_segments import (
    MAX_PLANE_OFFSET,
    ReferenceImage,
    Segment,
    merge_segments,
    select_segments,
)
from fusion_engine.io.formats.dicom_source import read_source
from fusion_engine.io.formats.dicom_tags import to_list
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.log import log_once
from fusion_engine.runtime.pool import check_cancelled

KIND = "DICOM RTSTRUCT"
_CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_MAX_OVERLAP = 0.05  # of the smaller structure: neighbours are drawn separately, so their outlines cross a little
_MIN_SPARSE_SLICES = 3  # this many slices, of which no two are adjacent, are not separate small structures


class _Contour(NamedTuple):
    segment: Segment
    frame: int | None
    indices: np.ndarray  # (vertex, 3), continuous


def list_segments(path: Path, dataset: Any) -> list[Segment]:
    """List the regions of interest, except points and lines."""
    items = _index_contour_items(dataset)
    types = {
        item.get("ReferencedROINumber"): item.get("RTROIInterpretedType")
        for item in dataset.get("RTROIObservationsSequence") or ()
    }
    segments = []
    for roi in dataset.get("StructureSetROISequence") or ():
        item = items.get(number := int(roi.ROINumber), {})
        if item.get("ContourSequence") and not _list_closed_contours(item):
            continue
        components = [min(max(int(component), 0), 255) for component in to_list(item.get("ROIDisplayColor"))]
        color = (components[0], components[1], components[2]) if len(components) == 3 else None
        segment = Segment.from_tags(number, str(roi.get("ROIName") or ""), str(roi.get("ROIDescription") or ""), color)
        segment.is_body = types.get(number) == "EXTERNAL"
        segments.append(segment)
    if not (segments and items):
        raise InputError(f"{path}: is a {KIND} without closed contours")
    return segments


def read_labels(
    path: Path, dataset: Any, image: ReferenceImage | None, selection: Collection[int | str], allows_overlap: bool
) -> Volume:
    """Fill the contours of the segments in `selection` on the grid of `image`, by default the series beside `path`."""
    segments = select_segments(path, list_segments(path, dataset), selection)
    series_uids = [
        series.get("SeriesInstanceUID", "")
        for frame in dataset.get("ReferencedFrameOfReferenceSequence") or ()
        for study in frame.get("RTReferencedStudySequence") or ()
        for series in study.get("RTReferencedSeriesSequence") or ()
    ]
    image = image or _find_image(path, series_uids)
    frames_of_reference = [roi.get("ReferencedFrameOfReferenceUID") for roi in dataset.StructureSetROISequence]
    image.check_identity(path, frames_of_reference, series_uids)
    items = _index_contour_items(dataset)
    contours = [
        _Contour(segment, image.find_frame(item.get("ContourImageSequence")), image.to_index(points))
        for segment in segments
        for item in _list_closed_contours(items.get(segment.number, {}))
        if len(points := _parse_points(item))
    ]
    if contours:
        _fill_contours(path, contours, image)
    return merge_segments(path, KIND, segments, image, np.inf if allows_overlap else _MAX_OVERLAP)


def _index_contour_items(dataset: Any) -> dict[int, Any]:
    return {int(item.ReferencedROINumber): item for item in dataset.get("ROIContourSequence") or ()}


def _list_closed_contours(item: Any) -> list[Any]:
    contours = item.get("ContourSequence") or ()
    return [contour for contour in contours if contour.get("ContourGeometricType") in _CLOSED_TYPES]


def _parse_points(contour: Any) -> np.ndarray:
    """Parse the (vertex, 3) points from the raw text, which is many times faster than pydicom's number objects."""
    value = contour.get_item("ContourData").value if "ContourData" in contour else None
    points = np.array(value.strip(b" \0").split(b"\\") if value and isinstance(value, bytes) else value or [], float)
    if not np.isfinite(points).all():
        raise ValueError("ContourData is not finite")
    return points.reshape(-1, 3)


def _find_image(path: Path, series_uids: Sequence[str]) -> ReferenceImage:
    try:
        source = read_source(path.parent, next(filter(None, series_uids), None))
    except InputError as error:
        raise InputError(
            f"{path}: is a {KIND}, whose contours need their image; give both in a manifest, with image and "
            "labels columns"
        ) from error
    return ReferenceImage(str(source.path), source.grid, source)


def _fill_contours(path: Path, contours: Sequence[_Contour], image: ReferenceImage) -> None:
    """Add the voxels inside `contours` to their segments."""
    shape = image.grid.shape
    offsets = np.max([np.abs(contour.indices - np.rint(contour.indices[0])).max(axis=0) for contour in contours], 0)
    axis = int(offsets.argmin())  # a converted image may store its slices along any axis
    hint = "pair it with the series on which it was drawn"
    if offsets[axis] > MAX_PLANE_OFFSET:
        raise InputError(f"{path}: its contours do not lie in the slices of {image.name} ({image.grid}); {hint}")
    polygons = defaultdict(list)
    for segment, frame, indices in contours:
        polygons[segment, frame, round(indices[0, axis])].append(np.delete(indices, axis, axis=1))
    slice_indices = sorted({index for _, _, index in polygons})
    if len(slice_indices) >= _MIN_SPARSE_SLICES and (gaps := np.diff(slice_indices)).min() == gaps.max() > 1:
        raise InputError(
            f"{path}: has contours on one in {gaps[0]} slices of {image.name}; interpolate them, or {hint}"
        )
    height, width = np.delete(shape, axis).tolist()
    for (segment, frame, index), slice_polygons in polygons.items():
        check_cancelled()
        if not 0 <= index < shape[axis]:
            log_once(path, f"its contours beyond the slices of {image.name} are ignored", logging.WARNING)
            continue
        voxels: list[Any] = list(np.divmod(np.flatnonzero(fill_polygons(slice_polygons, (height, width))), width))
        voxels.insert(axis, index)
        segment.voxels.append((frame, np.ravel_multi_index(voxels, shape)))
    if not any(segment.voxel_count for segment in {contour.segment for contour in contours}):
        raise InputError(f"{path}: its contours enclose no voxel of {image.name} ({image.grid}); {hint}")
