"""The crop of a target that registration works on."""

from dataclasses import dataclass

import numpy as np

from fusion_engine.core.geometry import Box, Grid
from fusion_engine.core.images import Scan
from fusion_engine.imaging.intensity import standardize_in_place
from fusion_engine.imaging.masks import compute_valid_mask, fill_invalid_voxels
from fusion_engine.imaging.resampling import resize_volumes
from fusion_engine.runtime.errors import InputError

_LATTICE_SAMPLES = 30_000  # enough to fill a joint histogram


@dataclass(frozen=True, eq=False)
class TargetCrop:
    """A target's voxels in the box that the results cover."""

    box: Box  # in the scan's indices
    grid: Grid  # of `box`
    voxels: np.ndarray  # (modality, z, y, x)
    valid_mask: np.ndarray  # False where voxels are ignored
    inner_box: Box  # in the indices of these arrays: where the images are compared
    slicewise: bool  # whether each slice is registered independently

    @property
    def lattice(self) -> Box:
        """A strided subsample of `inner_box`, for statistics. With `slicewise`, it includes every slice."""
        voxels_per_sample = self.valid_mask[self.inner_box].size / _LATTICE_SAMPLES
        step = max(round(voxels_per_sample ** (1 / (2 if self.slicewise else 3))), 1)
        strides = 1 if self.slicewise else step, step, step
        z, y, x = (slice(axis.start, axis.stop, stride) for axis, stride in zip(self.inner_box, strides))
        return z, y, x

    @property
    def lattice_grid(self) -> Grid:
        cropped = self.grid.crop(self.lattice)
        return Grid(cropped.shape, cropped.affine * [*(axis.step for axis in self.lattice), 1])

    def make_fixed_image(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardised modalities and the voxel weights of `inner_box`, resized to `shape`."""
        valid_mask = self.valid_mask[self.inner_box]
        voxels = self.voxels[:, *self.inner_box].copy()
        standardize_in_place(voxels, None if valid_mask.all() else valid_mask)
        return resize_volumes(voxels, shape), resize_volumes(valid_mask, shape)


def crop_target(scan: Scan, box: Box, slicewise: bool, full_grid: bool = False) -> TargetCrop:
    """Crop `scan` to `box`. With `full_grid`, keep all voxels and use `box` as the inner box."""
    if scan.grid.slice_axis not in (None, 0):
        raise ValueError(f"{scan.image.name} must be in canonical orientation, with its slices along z")
    z, y, x = (slice(0, size) for size in (scan.grid if full_grid else scan.grid.crop(box)).shape)
    outer_box, inner_box = ((z, y, x), box) if full_grid else (box, (z, y, x))
    grid, valid_mask = scan.grid.crop(outer_box), compute_valid_mask(scan)
    valid_mask = np.ones(grid.shape, bool) if valid_mask is None else valid_mask[outer_box]
    voxels = fill_invalid_voxels(np.stack([image.voxels[outer_box] for image in scan.channels]), valid_mask)
    crop = TargetCrop(outer_box, grid, voxels, valid_mask, inner_box, slicewise)
    if not valid_mask[crop.lattice].any():
        raise InputError(f"{scan.image.name}: the image is masked out or has no values around the atlases' labels")
    return crop
