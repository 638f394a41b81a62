"""The canonical orientation: one storage order for every image, so that results do not depend on a file's."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import permutations

import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap, Scan


@dataclass(frozen=True, eq=False)
class Reordering:
    """A permutation and flips of the last three axes. World coordinates of the voxels do not change."""

    order: tuple[int, ...]  # for each new axis, the original axis
    flipped: tuple[int, ...]  # the new axes that are reversed
    grid: Grid  # the new grid

    @classmethod
    def from_axes(cls, grid: Grid, order: tuple[int, ...], flipped: tuple[int, ...]) -> "Reordering":
        """Create the reordering that permutes the axes of `grid` by `order`, then reverses the `flipped` axes."""
        depth, height, width = shape = [grid.shape[axis] for axis in order]
        affine = grid.affine[:, [*order, 3]].astype(float)
        for axis in flipped:
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return cls(order, flipped, Grid((depth, height, width), affine))

    def reorder_array(self, array: np.ndarray) -> np.ndarray:
        """Return the (..., z, y, x) `array` in the new order, C-contiguous."""
        return np.ascontiguousarray(self.reorder_view(array))

    def reorder_view(self, array: np.ndarray) -> np.ndarray:
        """Return a view of the (..., z, y, x) `array` in the new order."""
        leading = array.ndim - 3
        transposed = array.transpose(*range(leading), *(leading + axis for axis in self.order))
        z, y, x = (slice(None, None, -1 if axis in self.flipped else 1) for axis in range(3))
        return transposed[..., z, y, x]

    def restore_array(self, array: np.ndarray) -> np.ndarray:
        """Invert `reorder_array`: return `array` in the original order, C-contiguous."""
        unflipped = np.flip(array, tuple(axis - 3 for axis in self.flipped))
        old_axes = [axis - 3 for axis in self.order]
        return np.ascontiguousarray(np.moveaxis(unflipped, (-3, -2, -1), old_axes))

    def reorder_image(self, image: Image) -> Image:
        valid, fill = (None if mask is None else self.reorder_array(mask) for mask in (image.valid, image.fill))
        return Image(self.reorder_array(image.voxels), self.grid, image.name, valid, fill=fill)

    def reorder_labels(self, labels: LabelMap) -> LabelMap:
        indices = self.reorder_array(labels.indices)
        return LabelMap(indices, labels.values, self.grid, labels.name, names=labels.names, colors=labels.colors)


@lru_cache(16)  # called with the same grid for every probability map of a result
def find_canonical_reordering(grid: Grid) -> Reordering:
    """Return the reordering to the axes closest to (superior, posterior, left), rolled to put `slice_axis` first."""
    direction = (grid.affine[:3, :3] / grid.spacing)[::-1]

    def score_order(order: tuple[int, ...]) -> tuple[float, ...]:
        columns = direction[:, order] * np.sign(direction[:, order].diagonal())
        # At 45°, the direction cosines break the tie, so that the storage order cannot.
        return tuple(np.round([columns.diagonal().prod(), *columns.ravel()], 4))

    order = max(permutations(range(3)), key=score_order)
    reversed_axes = [axis for world_axis, axis in enumerate(order) if direction[world_axis, axis] < 0]
    first = 0 if grid.slice_axis is None else order.index(grid.slice_axis)
    order = order[first:] + order[:first]
    return Reordering.from_axes(grid, order, tuple(order.index(axis) for axis in reversed_axes))


def find_reordering(grid: Grid, other: Grid) -> Reordering | None:
    """Return the reordering from `grid` to `other`; None unless they differ in storage order only."""
    steps = np.linalg.solve(grid.affine[:3, :3], other.affine[:3, :3])
    order = tuple(np.abs(steps).argmax(axis=0).tolist())
    if len(set(order)) < 3:
        return None
    flipped = tuple(new for new, old in enumerate(order) if steps[old, new] < 0)
    reordering = Reordering.from_axes(grid, order, flipped)
    return reordering if other.matches(reordering.grid) else None


def _quantize_grid(grid: Grid) -> Grid:
    """Round off the last digits of the affine, in which two headers of one image can differ.

    Registration makes discrete decisions, so those digits would otherwise affect the labels.
    """
    voxel_size = 2.0 ** np.round(np.log2(min(grid.spacing)))
    quantum = voxel_size * 2.0 ** np.array([-14, -14, -14, -4])  # three axis vectors, then the origin
    affine = grid.affine.copy()
    affine[:3] = np.round(affine[:3] / quantum) * quantum + 0.0  # adding 0 turns −0 into 0
    return Grid(grid.shape, affine)


def reorient_scan(scan: Scan) -> Scan:
    """Return the scan in the canonical orientation. It has no headers, so write results with the original's."""
    reordering = find_canonical_reordering(scan.grid)
    reordering = replace(reordering, grid=_quantize_grid(reordering.grid))
    return replace(
        scan,
        channels=tuple(map(reordering.reorder_image, scan.channels)),
        labels=None if scan.labels is None else reordering.reorder_labels(scan.labels),
        mask=None if scan.mask is None else reordering.reorder_array(scan.mask),
    )
