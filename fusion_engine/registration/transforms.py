"""The complete transform of a warped atlas, and its conversion to SimpleITK."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from fusion_engine.core.geometry import Grid, compute_index_matrix
from fusion_engine.imaging.resampling import resample_axis_aligned
from fusion_engine.registration.affines import make_affine
from fusion_engine.registration.atlases import Displacement

if TYPE_CHECKING:
    import SimpleITK as sitk

_TAPER_VOXELS = 8  # outside the registered box, the field falls to 0 over this distance, so that it stays continuous


@dataclass(frozen=True, eq=False)
class Deformation:
    """A displacement in the voxels of the registration `grid`."""

    grid: Grid
    field: np.ndarray  # (component, z, y, x); the components are (z, y, x), or (y, x) if slicewise
    slice_shifts: np.ndarray | None = None  # (z,): applied after `field`; the end values continue beyond `grid`

    def taper_field(self) -> Self:
        """Return the deformation on a larger grid, on whose border the field is 0."""
        is_padded = np.greater(self.grid.shape, 1).astype(int)
        field = np.pad(self.field, [(0, 0), *((width, width) for width in is_padded)], "edge")
        field = np.pad(field, [(0, 0), *((width, width) for width in _TAPER_VOXELS * is_padded)], "linear_ramp")
        widths = (_TAPER_VOXELS + 1) * is_padded
        shifts = None if self.slice_shifts is None else np.pad(self.slice_shifts, widths[0], "edge")
        _, depth, height, width = field.shape
        return type(self)(
            Grid((depth, height, width), self.grid.affine @ make_affine(np.eye(3), -widths)), field, shifts
        )

    def resample_displacement(self, grid: Grid) -> Displacement:
        """Return the displacement in the voxels of `grid`, whose axes must be parallel to those of `self.grid`."""
        if grid.matches(self.grid):
            return Displacement(self.field, self.slice_shifts)
        matrix = compute_index_matrix(grid, self.grid)
        field = resample_axis_aligned(self.field, matrix, grid.shape)
        field /= matrix.diagonal()[3 - len(field) : 3, None, None, None].astype(np.float32)
        return Displacement(field, None if self.slice_shifts is None else self.resample_shifts(grid))

    def resample_shifts(self, grid: Grid) -> np.ndarray:
        """Return the shift of each slice of `grid`, whose slices must be those of `self.grid`, or continue them."""
        assert self.slice_shifts is not None
        first_slice = round(compute_index_matrix(grid, self.grid)[0, 3])
        return self.slice_shifts.take(np.arange(grid.shape[0]) + first_slice, mode="clip")


@dataclass(frozen=True, eq=False)
class AtlasTransform:
    """The map from the target's LPS coordinates to an atlas's: `deformation`, and then `affine`."""

    target_grid: Grid  # in the canonical orientation
    atlas_grid: Grid  # likewise
    affine: np.ndarray  # 4×4
    deformation: Deformation | None = None  # tapered

    def to_sitk(self, dimension: int = 3) -> "sitk.CompositeTransform":
        """Return the transform with which `sitk.Resample(atlas, target, transform)` gives the warped atlas.

        `dimension` is that of the SimpleITK images. With 2, both must lie in the plane of x and y.
        """
        import SimpleITK as sitk

        linear, translation = self.affine[:dimension, :dimension], self.affine[:dimension, 3]
        transforms: list[sitk.Transform] = [sitk.AffineTransform(linear.ravel().tolist(), translation.tolist())]
        if self.atlas_grid.slice_axis == 0 and dimension == 3:  # as in our warp, each end slice is repeated once
            shifts = np.concatenate([[1], np.zeros(self.atlas_grid.shape[0]), [-1]])
            transforms.insert(0, _make_shift_transform(shifts, self.atlas_grid, first_slice=-1))
        if (deformation := self.deformation) is not None:
            if deformation.slice_shifts is not None and dimension == 3:
                transforms.append(
                    _make_shift_transform(deformation.resample_shifts(self.target_grid), self.target_grid)
                )
            transforms.append(_make_field_transform(deformation.field, deformation.grid, dimension))
        return sitk.CompositeTransform(transforms)  # applies the last one first


def _make_shift_transform(shifts: np.ndarray, grid: Grid, first_slice: int = 0) -> "sitk.Transform":
    """Return the transform that moves the slices of `grid` from `first_slice` on along z, by `shifts` slices each."""
    _, height, width = grid.shape
    field = np.zeros((3, len(shifts), 2, 2))  # constant in each slice, so four large pixels represent it
    field[0] = shifts[:, None, None]
    matrix = make_affine(np.diag([1, 2 * height, 2 * width]), np.array([first_slice, 0, 0]))
    return _make_field_transform(field, Grid((len(shifts), 2, 2), grid.affine @ matrix), 3)


def _make_field_transform(field: np.ndarray, grid: Grid, dimension: int) -> "sitk.Transform":
    """Convert a (component, z, y, x) `field` in the voxels of `grid` to a transform in millimetres."""
    import SimpleITK as sitk

    vectors = np.moveaxis(field, 0, -1) @ grid.affine[:dimension, 3 - len(field) : 3].T
    image = sitk.GetImageFromArray(vectors if dimension == 3 else vectors[0], isVector=True)
    spacing = grid.spacing[::-1]
    image.SetSpacing(spacing[:dimension])
    image.SetOrigin(grid.affine[:dimension, 3].tolist())
    image.SetDirection((grid.affine[:3, 2::-1] / spacing)[:dimension, :dimension].ravel().tolist())
    return sitk.DisplacementFieldTransform(image)
