"""Read a DICOM SEG object: binary, fractional or label map."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydicom.pixels import apply_color_lut

from fusion_engine.core.affines import to_validated_grid
from fusion_engine.core.geometry import Grid
from fusion_engine.core.label_legend import Color
from fusion_engine.core.volume import Volume
from fusion_engine.io.formats.dicom_colors import decode_cielab
from fusion_engine.io.formats.dicom_pixels import decode_pixels
from fusion_engine.io.formats.dicom_planes import count_frames
from fusion_engine.io.formats.dicom_segments import (
    MAX_PLANE_OFFSET,
    ReferenceImage,
    Segment,
    merge_segments,
    select_segments,
)
from fusion_engine.io.formats.dicom_tags import FrameTags, to_list
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import check_cancelled

KIND = "DICOM SEG"


class _Frame(NamedTuple):
    """One 2D mask, or one slice of a label map."""

    position: np.ndarray
    steps: np.ndarray  # (2, 3) millimetres to the next row and to the next column
    segment_number: int | None  # None in a label map
    references: Sequence[Any] | None  # to its source image
    temporal_index: int | None  # counting from 0


def list_segments(path: Path, dataset: Any) -> list[Segment]:
    segments = []
    for item in dataset.get("SegmentSequence") or ():
        if number := int(item.SegmentNumber):  # 0 is a label map's background
            name, description = (str(item.get(keyword) or "") for keyword in ("SegmentLabel", "SegmentDescription"))
            segments.append(Segment.from_tags(number, name, description, _read_color(dataset, item)))
    if not segments:
        raise InputError(f"{path}: is a {KIND} without segments")
    return segments


def read_labels(
    path: Path, dataset: Any, image: ReferenceImage | None, selection: Collection[int | str], allows_overlap: bool
) -> Volume:
    """Read the segments in `selection` onto the grid of `image`, or without one onto the grid of their frames."""
    all_segments = list_segments(path, dataset)
    segments = {segment.number: segment for segment in select_segments(path, all_segments, selection)}
    frames = [_parse_frame(path, dataset, index) for index in range(count_frames(path, dataset))]
    image = image or ReferenceImage("its own frames", _build_grid(path, dataset, frames))
    series_uids = [item.get("SeriesInstanceUID") for item in dataset.get("ReferencedSeriesSequence") or ()]
    image.check_identity(path, [dataset.get("FrameOfReferenceUID")], series_uids)
    is_fractional = dataset.get("SegmentationType") == "FRACTIONAL"
    threshold = int(dataset.get("MaximumFractionalValue") or 255) // 2 if is_fractional else 0
    known_numbers = {0, *(segment.number for segment in all_segments)}
    occupied_planes = set()
    for frame, pixels in zip(frames, _iter_pixels(path, dataset, len(frames)), strict=True):
        check_cancelled()
        if not len(offsets := np.flatnonzero(pixels > threshold)):
            continue
        numbers = pixels.ravel()[offsets] if frame.segment_number is None else np.array([frame.segment_number])
        if not known_numbers.issuperset(present := np.unique(numbers).tolist()):
            raise InputError(f"{path}: has pixels of the segment {max(set(present) - known_numbers)}, which it lacks")
        if segments.keys().isdisjoint(present):
            continue
        corner, indices = _locate_pixels(path, frame, pixels.shape, offsets, image)
        time = image.find_frame(frame.references)
        time = frame.temporal_index if time is None and not image.source else time
        if (key := (frame.segment_number, time, *corner)) in occupied_planes:
            raise InputError(
                f"{path}: has several frames for one segment and slice, as for a cine; give the DICOM series that "
                "it refers to in the manifest's image column"
            )
        occupied_planes.add(key)
        for number in segments.keys() & present:
            segments[number].voxels.append((time, indices if len(present) == 1 else indices[numbers == number]))
    return merge_segments(path, KIND, list(segments.values()), image, max_overlap=np.inf if allows_overlap else 0)


def _read_color(dataset: Any, item: Any) -> Color | None:
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        with suppress(TypeError):  # pydicom cannot apply an 8-bit palette of odd length
            color = apply_color_lut(np.array([item.SegmentNumber], np.uint16), dataset)[0]
            red, green, blue = (color[:3] >> 8 * (color.itemsize - 1)).tolist()
            return red, green, blue
    components = to_list(item.get("RecommendedDisplayCIELabValue"))
    return decode_cielab(components) if len(components) == 3 else None


def _parse_frame(path: Path, dataset: Any, index: int) -> _Frame:
    tags = FrameTags(dataset, index)
    position, orientation, spacing = (
        np.array(to_list(tags.find_value(keyword)), float)
        for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
    )
    if (len(position), len(orientation), len(spacing)) != (3, 6, 2):
        raise InputError(f"{path}: is a {KIND} without patient coordinates, as for a slide; export it as a label map")
    is_label_map = dataset.get("SegmentationType") == "LABELMAP"
    temporal_number = tags.find_number("TemporalPositionIndex")
    return _Frame(
        position,
        orientation.reshape(2, 3)[::-1] * spacing[:, None],
        None if is_label_map else int(tags.find_number("ReferencedSegmentNumber") or 1),
        tags.find_value("SourceImageSequence"),
        int(temporal_number) - 1 if temporal_number else None,
    )


def _iter_pixels(path: Path, dataset: Any, frame_count: int) -> Iterator[np.ndarray]:
    """Yield each frame. Binary frames are unpacked one at a time: all together can take gigabytes."""
    shape, size = (dataset.Rows, dataset.Columns), dataset.Rows * dataset.Columns
    if "PixelData" not in dataset:
        raise InputError(f"{path}: is truncated; it ends before its pixels")
    if dataset.BitsAllocated != 1 or dataset["PixelData"].is_undefined_length:
        yield from decode_pixels(path, dataset).reshape(frame_count, *shape)
        return
    packed = np.frombuffer(dataset.PixelData, np.uint8)
    if 8 * len(packed) < frame_count * size:
        raise InputError(f"{path}: is truncated; it ends before its last frame")
    for start in range(0, frame_count * size, size):
        bits = np.unpackbits(packed[start // 8 : (start + size + 7) // 8], bitorder="little")
        yield bits[start % 8 :][:size].reshape(shape)


def _locate_pixels(
    path: Path, frame: _Frame, shape: tuple[int, ...], offsets: np.ndarray, image: ReferenceImage
) -> tuple[list[int], np.ndarray]:
    """Return the voxel of the frame's first pixel, and the flat voxel indices of the pixels at the flat `offsets`."""
    extents = np.maximum(np.array(shape) - 1, 1)[:, None]
    corners = image.to_index(frame.position + np.vstack([np.zeros(3), frame.steps * extents]))
    origin, steps = np.rint(corners[0]).astype(int), np.rint((corners[1:] - corners[0]) / extents).astype(int)
    error = np.abs(corners - np.vstack([origin, origin + steps * extents])).max()
    if not (error <= MAX_PLANE_OFFSET and np.array_equal(steps @ steps.T, np.eye(2))):
        pixel_size = "×".join(f"{step:.5g}" for step in np.linalg.norm(frame.steps, axis=1)[::-1])
        raise InputError(
            f"{path} is not on the grid of {image.name}: it has a frame with pixels of {pixel_size} mm at "
            f"{tuple(frame.position.round(3).tolist())}, expected {image.grid.format_with_axes()}; pair it with "
            "the series on which it was drawn, or resample it by nearest neighbour"
        )
    voxels = origin[:, None] + steps.T @ np.array(np.divmod(offsets, shape[1]))
    if voxels.min() < 0 or (voxels.max(axis=1) >= image.grid.shape).any():
        raise InputError(f"{path}: has labels outside {image.name}; pair it with the series on which it was drawn")
    return origin.tolist(), np.ravel_multi_index(tuple(voxels), image.grid.shape)


def _build_grid(path: Path, dataset: Any, frames: Sequence[_Frame]) -> Grid:
    """Build the grid from the first frame along the normal to the last. Empty slices may have no frame."""
    steps = frames[0].steps
    normal = np.cross(steps[1], steps[0])
    normal /= np.linalg.norm(normal)
    positions = np.array(sorted((frame.position for frame in frames), key=lambda position: position @ normal))
    gaps = np.diff(positions @ normal)
    gaps = gaps[gaps > MAX_PLANE_OFFSET * np.linalg.norm(steps, axis=1).min()]
    tags = FrameTags(dataset, 0)
    spacing = abs(tags.find_number("SpacingBetweenSlices") or 0)
    if not spacing or np.abs(gaps / spacing - np.rint(gaps / spacing).clip(1)).max(initial=0) > MAX_PLANE_OFFSET:
        spacing = gaps.min() if len(gaps) else tags.find_number("SliceThickness") or 1
    depth = 1 + int(np.rint(gaps / spacing).sum())
    slice_step = (positions[-1] - positions[0]) / (depth - 1) if depth > 1 else normal * spacing
    affine = np.eye(4)
    affine[:3] = np.transpose([steps[1], steps[0], slice_step, positions[0]])
    return to_validated_grid(path, (depth, dataset.Rows, dataset.Columns), affine)
