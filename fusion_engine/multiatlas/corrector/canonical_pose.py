"""The anatomy's canonical pose: axes that follow it from subject to subject, independently of the image headers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fusion_engine.core.geometry import Grid

type Transforms = Mapping[int, np.ndarray]  # by atlas index: 4×4, from a subject's world coordinates to the atlas's


@dataclass(frozen=True, eq=False)
class CanonicalPose:
    """The canonical axes in every atlas, from which a subject's follow through its initial transforms."""

    axes: np.ndarray  # (atlas, 3, 3): the columns are canonical z, y and x in that atlas's world coordinates
    is_slicewise: bool  # whether z is the axis across thick slices, which no rotation may mix with another

    @classmethod
    def from_transforms(
        cls, grid: Grid, atlas_transforms: Mapping[int, Transforms], atlas_count: int, is_slicewise: bool
    ) -> Self:
        """Propagate the axes of `grid`, that of atlas 0, to all atlases, and scale them to the median size.

        `atlas_transforms` has the transforms of atlas 0, and of any others, by atlas index.
        """
        seed = {0: grid.affine[:3, :3] / grid.spacing}
        direct = {i: _propagate_axes(affines, seed) for i, affines in atlas_transforms.items() if 0 in affines}
        known = {i: _propagate_axes(affines, direct | seed) for i, affines in atlas_transforms.items()}
        axes = _complete_axes(known, atlas_transforms, atlas_count)
        sizes = np.linalg.norm(axes[:, :, 1:], axis=1).mean(axis=1)
        return cls(axes / np.median(sizes), is_slicewise)

    def add_atlases(self, atlas_transforms: Mapping[int, Transforms], atlas_count: int) -> Self:
        """Return the same pose for `atlas_count` atlases, of which this pose's are the first."""
        return replace(self, axes=_complete_axes(dict(enumerate(self.axes)), atlas_transforms, atlas_count))

    @property
    def lateral_axis(self) -> int:
        """The canonical axis that is closest to the patient's left-right axis."""
        return int(np.abs(self.axes[:, 0]).mean(axis=0).argmax())

    def compute_index_matrix(self, transforms: Transforms, grid: Grid) -> np.ndarray:
        """Compute the 3×3 matrix from canonical millimetres to a subject's (z, y, x) indices.

        In millimetres it is a similarity transform: a rotation, an isotropic scale and possibly a reflection.
        """
        spacing, axes = np.array(grid.spacing), _propagate_axes(transforms, dict(enumerate(self.axes)))
        grid_axes = np.linalg.solve(grid.affine[:3, :3] / spacing, axes)
        if not self.is_slicewise:
            return _project_to_similarity(grid_axes) / spacing[:, None]
        slice_axis = int(np.abs(grid_axes[:, 0]).argmax())
        plane_axes = [axis for axis in range(3) if axis != slice_axis]
        matrix = np.zeros((3, 3))
        matrix[slice_axis, 0] = np.copysign(1, grid_axes[slice_axis, 0])
        matrix[plane_axes, 1:] = _project_to_similarity(grid_axes[plane_axes, 1:])
        return matrix / spacing[:, None]


def _propagate_axes(transforms: Transforms, axes: Mapping[int, np.ndarray]) -> np.ndarray:
    """Map each atlas's `axes` to the subject, and take the median, which is robust to a misaligned atlas."""
    return np.median([np.linalg.solve(transforms[i][:3, :3], axes[i]) for i in transforms if i in axes], axis=0)


def _complete_axes(known: Mapping[int, np.ndarray], transforms: Mapping[int, Transforms], count: int) -> np.ndarray:
    """Return the axes of `count` atlases. Those that are not `known` follow from the `transforms` of known ones."""

    def estimate_axes(index: int) -> np.ndarray:
        mapped = [
            affines[index][:3, :3] @ known[i] for i, affines in transforms.items() if i in known and index in affines
        ]
        return np.median(mapped, axis=0) if mapped else _propagate_axes(transforms[index], known)

    return np.array([known[index] if index in known else estimate_axes(index) for index in range(count)])


def _project_to_similarity(matrix: np.ndarray) -> np.ndarray:
    """Replace the singular values of `matrix` with their geometric mean."""
    left, singular_values, right = np.linalg.svd(matrix)
    return left @ right * singular_values.prod() ** (1 / len(singular_values))
