"""Atlases in the compact form that a batch keeps in memory, and their resampling onto a target."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fusion_engine.core.bounding_box import find_label_bounds
from fusion_engine.core.geometry import Box, Grid, compute_index_matrix
from fusion_engine.core.images import Scan
from fusion_engine.imaging.intensity import estimate_mode, estimate_robust_range, map_intensities
from fusion_engine.imaging.masks import compute_valid_mask, fill_invalid_voxels
from fusion_engine.imaging.resampling import ALIASING_STEP, apply_antialiasing, resample_labels, resample_volumes
from fusion_engine.registration.affines import compute_box_around, transform_points
from fusion_engine.registration.partial_labels import list_annotated_indices, mask_near_known

MAX_QUANTIZED = np.iinfo(np.uint16).max
_OUTLIER_RANGES = 8  # clip this many robust ranges outside the robust range, so that outliers cost no precision
_MAX_BOUNDARY_POINTS = 2000  # bounds the cost of transforming a label boundary
_EXTENSION_SLICES, _EXTENSION_VOXELS = 1, 4  # extend labels at the image edge, since a target may cover more
_MIN_BLANK_FRACTION = 0.2  # a value that fills this fraction of the image is an erased background


@dataclass(frozen=True, eq=False)
class Atlas:
    """An atlas with quantized intensities and cropped labels."""

    id: str
    grid: Grid
    intensities: np.ndarray  # uint16 (modality, z, y, x), each modality on its own scale
    intensity_range: tuple[float, float]  # the first modality's values that 0 and the largest uint16 stand for
    labels: np.ndarray  # label indices, cropped to their bounding box plus a border of background; some estimated
    label_grid: Grid
    boundary_points: np.ndarray  # (4, point): homogeneous LPS points on the labels, including the extreme ones
    blank_value: int | None  # the first modality's value in an erased background (after skull stripping), if any
    known: np.ndarray | None  # uint8 on `grid`: 0 where `labels` are estimates; None if none are
    annotated_indices: tuple[int, ...] | None  # any other index in `labels` is an estimate; None for all

    def dequantize_in_place(self, voxels: np.ndarray) -> None:
        """Convert C-contiguous float32 `voxels` of the first modality from quantized to original intensities."""
        map_intensities(voxels, (0, MAX_QUANTIZED), self.intensity_range)

    def mask_annotated(self, label_count: int) -> np.ndarray:
        """Return whether the atlas annotates each of the first `label_count` label indices."""
        indices = np.arange(label_count)
        return np.isin(indices, self.annotated_indices or indices)


class Displacement(NamedTuple):
    """The displacement of a grid's voxels before the initial transform, in the form that `resample` takes."""

    field: np.ndarray | None = None
    slice_shifts: np.ndarray | None = None


NO_DISPLACEMENT = Displacement()


@dataclass(frozen=True, eq=False)
class AlignedAtlas:
    """An atlas with its initial transform."""

    atlas: Atlas
    transform: np.ndarray  # target LPS to atlas LPS

    def resample_images(self, grid: Grid, displacement: Displacement = NO_DISPLACEMENT) -> np.ndarray:
        """Return the quantized intensities on `grid` as float32 (modality, z, y, x), antialiased if needed."""
        source, intensities = self.atlas.grid, self.atlas.intensities
        matrix = compute_index_matrix(grid, source, self.transform)
        steps = np.abs(matrix[:3, :3] * np.greater(grid.shape, 1)).max(axis=1)
        if source.slice_axis is not None:
            steps[source.slice_axis] = 1
        if steps.max() > ALIASING_STEP:
            box = _compute_source_box(matrix, grid, displacement, steps, source)
            matrix[:3, 3] -= [axis.start for axis in box]
            intensities = apply_antialiasing(intensities[:, *box], steps)
        return resample_volumes(intensities, matrix, grid.shape, *displacement)

    def resample_foreground(self, grid: Grid) -> np.ndarray:
        """Return a soft mask on `grid`: 0 where the atlas has its `blank_value`, and 1 elsewhere."""
        matrix = compute_index_matrix(grid, self.atlas.grid, self.transform)
        return resample_volumes(self.atlas.intensities[0] != self.atlas.blank_value, matrix, grid.shape)

    def resample_labels(self, grid: Grid, displacement: Displacement = NO_DISPLACEMENT) -> np.ndarray:
        """Return the labels of the whole anatomy on `grid`, estimates included."""
        return self._resample_indices(self.atlas.labels, self.atlas.label_grid, grid, displacement)

    def resample_annotations(self, grid: Grid, displacement: Displacement = NO_DISPLACEMENT) -> np.ndarray:
        """Return only the labels that the atlas annotates. Outside `resample_known`, they are still estimates."""
        labels = self.atlas.labels
        if self.atlas.annotated_indices is not None:
            labels = labels * self.atlas.mask_annotated(int(labels.max()) + 1)[labels]
        return self._resample_indices(labels, self.atlas.label_grid, grid, displacement)

    def resample_known(self, grid: Grid, displacement: Displacement = NO_DISPLACEMENT) -> np.ndarray:
        """Return where known voxels have most of the weight in the interpolated labels."""
        if self.atlas.known is None:
            shifts = displacement.slice_shifts
            return np.ones((*(() if shifts is None else shifts.shape[:-1]), *grid.shape), bool)
        return self._resample_indices(self.atlas.known, self.atlas.grid, grid, displacement).view(bool)

    def _resample_indices(self, indices: np.ndarray, source: Grid, grid: Grid, offsets: Displacement) -> np.ndarray:
        return resample_labels(indices, compute_index_matrix(grid, source, self.transform), grid.shape, *offsets)


def _compute_source_box(matrix: np.ndarray, grid: Grid, offsets: Displacement, margin: np.ndarray, source: Grid) -> Box:
    """Return the box of `source` that resampling reads, so that the cost does not grow with the atlas."""
    low, high = np.zeros(3), np.subtract(grid.shape, 1.0)
    field, shifts = offsets
    if field is not None:
        low[-len(field) :] += field.min(axis=(1, 2, 3))
        high[-len(field) :] += field.max(axis=(1, 2, 3))
    if shifts is not None:
        low[0], high[0] = low[0] + shifts.min(), high[0] + shifts.max()
    radius = np.abs(matrix[:3, :3]) @ (high - low) / 2 + margin
    return compute_box_around(source, transform_points(matrix, (low + high) / 2), radius * source.spacing)


def prepare_atlas(scan: Scan) -> Atlas:
    """Convert a scan from `complete_labels` to an `Atlas`. Invalid voxels take the value of the nearest valid one."""
    assert scan.labels is not None
    valid_mask = compute_valid_mask(replace(scan, mask=None))
    channels = fill_invalid_voxels(np.stack([image.voxels for image in scan.channels]), valid_mask)
    labels, label_grid = _crop_labels(scan.labels.indices, scan.grid)
    ranges = [_scale_to_quantized_range(channel) for channel in channels]
    intensities = channels.astype(np.uint16)
    mode, fraction = estimate_mode(intensities[0])
    blank = int(mode) if fraction >= _MIN_BLANK_FRACTION else None
    boundary, known = _sample_boundary(labels, label_grid), None
    if scan.mask is not None:  # labels that are interpolated over one thin voxel are as good as warped ones
        known = mask_near_known(scan.mask, scan.grid.slice_axis).view(np.uint8)
    return Atlas(
        scan.id,
        scan.grid,
        intensities,
        ranges[0],
        labels,
        label_grid,
        boundary,
        blank,
        known,
        list_annotated_indices(scan),
    )


def _scale_to_quantized_range(voxels: np.ndarray) -> tuple[float, float]:
    """Scale `voxels` in place to the range of uint16, and return the original values of its two ends."""
    low, high = estimate_robust_range(voxels)
    margin = _OUTLIER_RANGES * (high - low)
    low, high = max(low - margin, float(voxels.min())), min(high + margin, float(voxels.max()))
    map_intensities(voxels, (low, high), (0.5, MAX_QUANTIZED + 0.5))  # so that the cast rounds
    return low, high


def _crop_labels(labels: np.ndarray, grid: Grid) -> tuple[np.ndarray, Grid]:
    """Crop `labels` to their bounding box, extend them at the image edge and add a border of background."""
    corner = np.zeros(3, int)
    for axis, (first, last) in enumerate(find_label_bounds(labels).tolist()):
        if (size := labels.shape[axis]) == 1:
            continue
        extension = _EXTENSION_SLICES if axis == grid.slice_axis else _EXTENSION_VOXELS
        start, stop = first - extension * (first == 0), last + 1 + extension * (last == size - 1)
        labels = labels.take(np.arange(start - 1, stop + 1), axis, mode="clip")
        labels.swapaxes(0, axis)[[0, -1]] = 0
        corner[axis] = start - 1
    matrix = grid.affine.copy()
    matrix[:3, 3] = grid.to_world(corner)
    depth, height, width = labels.shape
    return labels, Grid((depth, height, width), matrix)


def _sample_boundary(labels: np.ndarray, grid: Grid) -> np.ndarray:
    """Return `Atlas.boundary_points`, sampled from the first and last labelled voxel of each row."""
    labeled = labels > 0
    z, y = np.nonzero(labeled.any(axis=2))
    row_ends = labeled.argmax(axis=2), labels.shape[2] - 1 - labeled[..., ::-1].argmax(axis=2)
    points = np.concatenate([np.stack([z, y, x[z, y]], axis=1) for x in row_ends])
    extremes = points[[*points.argmin(axis=0), *points.argmax(axis=0)]]
    subsample = points[:: len(points) // _MAX_BOUNDARY_POINTS + 1]
    world = grid.to_world(np.concatenate([extremes, subsample])).T
    return np.vstack([world, np.ones(world.shape[1])])
