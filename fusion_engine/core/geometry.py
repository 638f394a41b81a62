"""The mapping between voxel indices and world coordinates. docs/geometry.md states the conventions."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

type Box = tuple[slice, slice, slice]  # a (z, y, x) bounding box
type Spacing = tuple[float, float, float]  # (z, y, x) millimetres

_THICK_SLICE_RATIO = 2.5  # from this anisotropy on, adjacent slices differ too much for 3D patches
SHEAR_TOLERANCE = 0.01  # cosine between two axes; rounding to two decimals stays below it
_MATCH_TOLERANCE_VOXELS = 0.01  # covers rounded headers, and is far below a visible shift

_AXIS_LETTERS = "RL", "AP", "IS"  # of the negative and the positive direction of each LPS axis
_MIN_LETTER_COSINE = 0.25  # a direction about 15° off an axis gets a second letter


@dataclass(frozen=True, eq=False)
class Grid:
    """A (z, y, x) shape, and the 4×4 affine from (z, y, x, 1) indices to LPS millimetres."""

    shape: tuple[int, int, int]
    affine: np.ndarray

    @classmethod
    def from_spacing(cls, shape: tuple[int, ...], spacing: Spacing = (1.0, 1.0, 1.0)) -> "Grid":
        """Create an axis-aligned grid whose first voxel is at the origin."""
        affine = np.eye(4)
        affine[:3, :3] = np.diag(spacing)[::-1]
        depth, height, width = shape
        return cls((depth, height, width), affine)

    @cached_property
    def spacing(self) -> Spacing:
        z, y, x = np.linalg.norm(self.affine[:3, :3], axis=0).tolist()
        return z, y, x

    @property
    def voxel_volume(self) -> float:
        """The volume of one voxel, in cubic millimetres."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) if self.is_sheared else math.prod(self.spacing)

    @cached_property
    def is_sheared(self) -> bool:
        """Whether the axes are not at right angles, as with a tilted gantry."""
        return compute_shear(self.affine[:3, :3] / self.spacing) > SHEAR_TOLERANCE

    @cached_property
    def slice_axis(self) -> int | None:
        """The through-plane axis of a 2D image or a stack of thick slices; None for any other volume."""
        if 1 in self.shape:
            return self.shape.index(1)
        _, in_plane, through_plane = sorted(self.spacing)
        is_thick = through_plane >= _THICK_SLICE_RATIO * in_plane * (1 - 1e-6)  # tolerates float32 headers
        return self.spacing.index(through_plane) if is_thick else None

    @cached_property
    def _inverse(self) -> np.ndarray:
        return np.linalg.inv(self.affine[:3, :3])

    def to_world(self, indices: np.ndarray) -> np.ndarray:
        """Convert (..., 3) indices in (z, y, x) order to LPS millimetres."""
        return np.asarray(indices) @ self.affine[:3, :3].T + self.affine[:3, 3]

    def to_index(self, points: np.ndarray) -> np.ndarray:
        """Convert (..., 3) LPS points to continuous (z, y, x) indices."""
        return (np.asarray(points) - self.affine[:3, 3]) @ self._inverse.T

    def crop(self, box: Box) -> "Grid":
        """Return the grid of the voxels in `box`, which keep their world coordinates."""
        ranges = [range(size)[axis_slice] for size, axis_slice in zip(self.shape, box)]
        affine = self.affine.copy()
        affine[:3, 3] = self.to_world(np.array([indices.start for indices in ranges]))
        depth, height, width = map(len, ranges)
        return Grid((depth, height, width), affine)

    def matches(self, other: "Grid") -> bool:
        """Return whether both grids have the same voxels, within the rounding error of headers."""
        if self.shape != other.shape:
            return False
        if self.affine.tobytes() == other.affine.tobytes():
            return True
        corners = np.array(list(product(*((0, size - 1) for size in self.shape))))
        error = self.to_index(other.to_world(corners)) - corners
        return bool(np.abs(error).max() <= _MATCH_TOLERANCE_VOXELS)

    def format_with_axes(self) -> str:
        """Format the grid with the directions of its x, y and z axes, for messages that compare two grids."""
        directions = np.round(self.affine[:3, :3] / self.spacing, 4).T[::-1] + 0.0
        axes = " ".join("({:g}, {:g}, {:g})".format(*axis) for axis in directions)
        return f"{self} along {axes}"

    def __str__(self) -> str:
        size = "×".join(map(str, self.shape[::-1]))
        spacing = "×".join(f"{step:.5g}" for step in self.spacing[::-1])
        origin = ", ".join(f"{position:.6g}" for position in self.affine[:3, 3])
        return f"{size} voxels of {spacing} mm at ({origin})"


def compute_shear(direction: np.ndarray) -> float:
    """Return the largest absolute cosine between two of the unit columns of the 3×3 matrix `direction`."""
    (_, first, second), (_, _, third), _ = (direction.T @ direction).tolist()
    return max(abs(first), abs(second), abs(third))


def compute_index_matrix(grid: Grid, source: Grid, transform: np.ndarray | None = None) -> np.ndarray:
    """Return the 4×4 matrix from indices of `grid` to indices of `source`.

    `transform` maps world coordinates of `grid` to those of `source`; the default is the identity.
    """
    return np.linalg.solve(source.affine, grid.affine if transform is None else transform @ grid.affine)


def format_direction(direction: np.ndarray) -> str:
    """Return the letters of a unit `direction` in LPS, that of its largest component first."""
    axes = [axis for axis in np.argsort(-np.abs(direction)) if abs(direction[axis]) > _MIN_LETTER_COSINE]
    return "".join(_AXIS_LETTERS[axis][int(direction[axis] > 0)] for axis in axes)
