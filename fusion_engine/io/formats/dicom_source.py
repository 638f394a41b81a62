"""The chosen stack of a DICOM directory, without its pixels: what SEG and RTSTRUCT objects refer to."""

import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.io.formats.dicom_layout import build_grid, sort_planes
from fusion_engine.io.formats.dicom_planes import NotAnImageError, Plane, read_planes
from fusion_engine.io.formats.dicom_series import choose_stack
from fusion_engine.io.formats.dicom_stacks import Stack
from fusion_engine.io.formats.dicom_tags import to_number
from fusion_engine.io.registry import list_visible_files
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import check_cancelled


@dataclass(frozen=True, eq=False)
class SourceSeries:
    """The images of one volume or cine."""

    path: Path
    stack: Stack
    slices: list[list[Plane]]  # by slice, then by frame
    grid: Grid

    @property
    def frame_count(self) -> int:
        return len(self.slices[0])

    @cached_property
    def slice_offsets(self) -> np.ndarray:
        """The (slice, 3) offset in voxels of each slice's declared position from its position on the regular grid."""
        offsets = self.grid.to_index(np.array([frames[0].position for frames in self.slices]))
        offsets[:, 0] -= np.arange(len(offsets))
        return offsets

    def to_world(self, z: int, points: np.ndarray) -> np.ndarray:
        """Convert (point, 2) continuous (row, column) indices in the slice `z` to LPS millimetres."""
        return self.grid.to_world(np.insert(points, 0, z, axis=1) + self.slice_offsets[z])

    def find_frame(self, reference: Any) -> int | None:
        """Return the index of the time frame of the image that a reference item names, or None."""
        key = reference.get("ReferencedSOPInstanceUID"), to_number(reference.get("ReferencedFrameNumber"))
        frames = self._frames_by_reference.get(key) or self._frames_by_reference.get((key[0], None), set())
        return min(frames) if len(frames) == 1 else None

    @cached_property
    def _frames_by_reference(self) -> dict[tuple[str, float | None], set[int]]:
        frames: dict[tuple[str, float | None], set[int]] = {}
        for planes in self.slices:
            for frame, plane in enumerate(planes):
                for number in (None, plane.index + 1):
                    frames.setdefault((plane.instance_uid, number), set()).add(frame)
        return frames


def suppress_tag_warnings() -> AbstractContextManager[Any]:
    """Hide pydicom's warnings about nonconforming tags: they quote values that may identify the patient."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def read_source(path: Path, series: str | None = None) -> SourceSeries:
    """Read the headers of the stack `series`. Raise `NotAnImageError` if `path` has only other DICOM objects."""
    with suppress_tag_warnings():
        stack = choose_stack(path, _collect_planes(path), series)
        slices = sort_planes(path, stack)
        return SourceSeries(path, stack, slices, build_grid(path, stack, slices))


def list_dicom_candidates(path: Path) -> list[Path]:
    return list_visible_files(path, recursive=True) if path.is_dir() else [path]


def _collect_planes(path: Path) -> list[Plane]:
    planes, other_objects = [], dict[str, Path]()
    for file in list_dicom_candidates(path):
        check_cancelled()
        try:
            with wrap_read_errors(file):
                planes += read_planes(file)
        except NotAnImageError as description:
            other_objects.setdefault(str(description), file)
    if planes:
        return planes
    if other_objects:
        raise NotAnImageError("\n".join(f"{file}: is not an image, but {kind}" for kind, file in other_objects.items()))
    hint = "; to use its image files, list them in a manifest" if path.is_dir() else ""
    raise InputError(f"{path}: contains no DICOM images and no PNG or TIFF slices{hint}")
