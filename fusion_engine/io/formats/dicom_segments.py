"""What DICOM SEG and RTSTRUCT objects share as labels: segments, and the image on whose grid they are placed."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.label_legend import Color
from fusion_engine.core.label_names import to_name_key
from fusion_engine.core.limits import check_shape
from fusion_engine.core.volume import Header, Volume
from fusion_engine.io.formats.dicom_source import SourceSeries
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.log import log_once

MAX_PLANE_OFFSET = 0.25  # voxels between a frame or contour and the image's slice; absorbs rounded positions
_VALUE_NAME = re.compile(r"label ([1-9]\d{0,14})", re.ASCII)  # `LabelLegend.get_name` of an unnamed label


@dataclass(eq=False)
class Segment:
    """One structure, and the voxels that were found for it."""

    number: int  # in its file
    value: int
    name: str  # empty if it has none
    color: Color | None
    is_body: bool = False
    voxels: list[tuple[int | None, np.ndarray]] = field(default_factory=list)  # time frame, flat (z, y, x) indices

    @classmethod
    def from_tags(cls, number: int, name: str, description: str, color: Color | None) -> "Segment":
        """Create a segment. A name or description such as "label 44" gives its value, which is otherwise `number`."""
        name = name.strip()
        name_match = _VALUE_NAME.fullmatch(name)
        match = name_match or _VALUE_NAME.fullmatch(description.strip())
        return cls(number, int(match[1]) if match else number, "" if name_match else name, color)

    @property
    def voxel_count(self) -> int:
        return sum(len(indices) for _, indices in self.voxels)

    def __str__(self) -> str:
        return repr(self.name) if self.name else f"label {self.value}"


@dataclass(frozen=True, eq=False)
class ReferenceImage:
    """The image that labels belong to."""

    name: str
    grid: Grid
    source: SourceSeries | None = None  # if it is DICOM

    def to_index(self, points: np.ndarray) -> np.ndarray:
        """Convert (point, 3) LPS points of one plane to continuous (z, y, x) indices."""
        indices = self.grid.to_index(points)
        if self.source is None:
            return indices
        distances = np.abs(np.arange(self.grid.shape[0]) + self.source.slice_offsets[:, 0] - indices[0, 0])
        return indices - self.source.slice_offsets[distances.argmin()]

    def find_frame(self, references: Sequence[Any] | None) -> int | None:
        """Return the index of the time frame of the one image in `references`, or None if that is unknown."""
        return self.source.find_frame(references[0]) if self.source and references and len(references) == 1 else None

    def check_identity(self, path: Path, frames_of_reference: Collection[str], series_uids: Collection[str]) -> None:
        """Reject labels that were drawn in another coordinate system, such as another patient's."""
        if self.source is None or self.source.stack.series.intersection(series_uids):
            return
        image_frame = self.source.slices[0][0].frame_of_reference
        if image_frame and any(frames_of_reference) and image_frame not in frames_of_reference:
            raise InputError(
                f"{path}: does not belong to {self.name}: it refers to another series and another frame of "
                "reference; pair it with the series on which it was drawn"
            )


def select_segments(path: Path, segments: Sequence[Segment], selection: Collection[int | str]) -> list[Segment]:
    """Return the segments whose values or names are in `selection`. Without one, omit only the body's outline."""
    max_value, used_values = max(segment.value for segment in segments), {0}
    for segment in segments:
        if segment.value < 0 or segment.value in used_values:
            segment.value = max_value = max(max_value, 0) + 1
        used_values.add(segment.value)
    if not selection:
        structures = [segment for segment in segments if not segment.is_body] or list(segments)
        if len(structures) < len(segments):
            log_once(path, "its outline of the body (EXTERNAL) is ignored", logging.INFO)
        return structures
    keys = {to_name_key(item) if isinstance(item, str) else item for item in selection}
    if selected := [segment for segment in segments if {segment.value, to_name_key(segment.name)} & keys]:
        return selected
    listing = ", ".join(f"{segment.value} {segment.name}".strip() for segment in segments)
    raise InputError(f"{path}: has none of the labels that annotated_labels lists; its segments are {listing}")


def merge_segments(
    path: Path, kind: str, segments: Sequence[Segment], image: ReferenceImage, max_overlap: float
) -> Volume:
    """Paint `segments` into one label volume, in which the smaller of two segments gets their common voxels.

    Raise `InputError` if those are more than the fraction `max_overlap` of it. The volume has the frames of a cine
    only if the time frame of every part of every segment is known.
    """
    frames = {frame for segment in segments for frame, _ in segment.voxels}
    frame_count = image.source.frame_count if image.source else 1 + max(filter(None, frames), default=0)
    if None in frames:
        if len(frames) > 1 and frame_count > 1:
            raise InputError(f"{path}: only some of its labels refer to images of the cine {image.name}")
        frame_count = 1
    check_shape(path, (*image.grid.shape[::-1], frame_count))
    by_value = {segment.value: segment for segment in segments}
    values = np.zeros((frame_count, 1, *image.grid.shape), np.min_scalar_type(max(by_value)))
    flat_frames = values.reshape(frame_count, -1)
    for segment in sorted(segments, key=lambda segment: -segment.voxel_count):
        covered_values = [np.zeros(0, values.dtype)]
        for frame, indices in segment.voxels:
            flat = flat_frames[frame if frame and frame_count > 1 else 0]
            previous = flat[indices]
            covered_values.append(previous[(previous != 0) & (previous != segment.value)])
            flat[indices] = segment.value
        if len(covered := np.concatenate(covered_values)):
            distinct, counts = np.unique(covered, return_counts=True)
            overlap = f"its segments overlap ({by_value[distinct[counts.argmax()]]} and {segment})"
            if len(covered) > max_overlap * segment.voxel_count:
                raise InputError(
                    f"{path}: {overlap}, but a voxel can have one label only; list the segments to use in the "
                    "manifest's annotated_labels column. Where those overlap, the smaller one gets the voxel"
                )
            log_once(path, f"{overlap}; the smaller one gets the common voxels", logging.INFO)
    ordered = sorted(by_value.items())
    header = Header(
        axes="TZYX" if frame_count > 1 else "ZYX",
        segment_names=tuple((value, segment.name) for value, segment in ordered if segment.name),
        segment_colors=tuple((value, segment.color) for value, segment in ordered if segment.color),
        label_object=kind,
    )
    return Volume(values, image.grid, str(path), header)
