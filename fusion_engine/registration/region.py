"""The region of a target that the atlases' labels cover, and the grid on which it is registered."""

from collections.abc import Sequence

import numpy as np

from fusion_engine.core.geometry import Box, Grid
from fusion_engine.imaging.resampling import rescale_grid
from fusion_engine.imaging.smoothing import smooth_relative
from fusion_engine.registration.atlases import AlignedAtlas
from fusion_engine.registration.settings import RegistrationSettings
from fusion_engine.registration.target import TargetCrop
from fusion_engine.runtime.pool import map_parallel

_OUTLIER_FRACTION = 0.15  # of the atlases may extend past each side: a few initial transforms are always poor
_MARGIN = 0.2  # fraction of the labels' size: space for the deformation, against run time
_MIN_MARGIN_VOXELS, _MAX_MARGIN_VOXELS = 6, 24  # in atlas voxels
_MAX_SPACING_RATIO = 1.25  # to the atlases' voxel size, since the deformation's parameters are in voxels
_NEAR_SIGMA = 0.04  # fraction of the box size: how far the neighborhood of the labels extends
_MIN_LABEL_DENSITY = 0.1  # fraction of the peak density: excludes voxels that few atlases label
_MAX_DENSITY_ATLASES = 20  # enough to estimate that density


def compute_label_box(grid: Grid, atlases: Sequence[AlignedAtlas]) -> Box | None:
    """Return the bounding box of most atlases' labels plus a margin, or None if the labels are outside `grid`."""
    matrices = np.linalg.inv([aligned.transform for aligned in atlases] @ grid.affine)[:, :3]
    boundaries = [matrix @ aligned.atlas.boundary_points for matrix, aligned in zip(matrices, atlases)]
    low = np.quantile([points.min(axis=1) for points in boundaries], _OUTLIER_FRACTION, axis=0)
    high = np.quantile([points.max(axis=1) for points in boundaries], 1 - _OUTLIER_FRACTION, axis=0)
    if np.any(high < -0.5) or np.any(low > np.subtract(grid.shape, 0.5)):
        return None
    voxel_size = _compute_median_voxel_size(atlases)
    label_size = _average_in_plane((high - low + 1) * grid.spacing, grid)
    margin_mm = np.clip(_MARGIN * label_size, _MIN_MARGIN_VOXELS * voxel_size, _MAX_MARGIN_VOXELS * voxel_size)
    margin = np.maximum(margin_mm / np.array(grid.spacing), 1)
    starts = np.maximum(np.rint(low - margin), 0)
    stops = np.minimum(np.rint(high + margin) + 1, grid.shape)
    z, y, x = (slice(int(start), int(stop)) for start, stop in zip(starts, stops))
    return z, y, x


def make_registration_grid(target: TargetCrop, atlases: Sequence[AlignedAtlas], settings: RegistrationSettings) -> Grid:
    """Return the grid of the inner box, with its spacing clamped to near the atlases' voxel size. Slices are kept."""
    grid, voxel_size = target.grid.crop(target.inner_box), _compute_median_voxel_size(atlases)
    if settings.slicewise is False and not target.slicewise:  # the thickness of the atlases' slices counts too
        voxel_size = float(np.cbrt(np.median([aligned.atlas.grid.voxel_volume for aligned in atlases])))
    z, y, x = np.clip(grid.spacing, voxel_size / _MAX_SPACING_RATIO, voxel_size * _MAX_SPACING_RATIO)
    return rescale_grid(grid, (grid.spacing[0] if target.slicewise else z, y, x))


def mask_near_labels(target: TargetCrop, atlases: Sequence[AlignedAtlas]) -> np.ndarray:
    """Mask the valid voxels of `target.lattice` that are near atlas labels, or all valid voxels if none is."""
    grid, valid_mask = target.lattice_grid, target.valid_mask[target.lattice]
    subset = atlases[:: -(-len(atlases) // _MAX_DENSITY_ATLASES)]
    labeled = np.array(map_parallel(lambda aligned: aligned.resample_labels(grid), subset)) > 0
    density = smooth_relative(labeled.sum(axis=0, dtype=np.float32), _NEAR_SIGMA, target.slicewise)
    return valid_mask & (density >= _MIN_LABEL_DENSITY * density[valid_mask].max())


def _average_in_plane(lengths: Sequence[float], grid: Grid) -> float:
    """Return the geometric mean of `lengths` over the axes other than `grid.slice_axis`."""
    return float(np.exp(np.log(lengths)[np.arange(3) != grid.slice_axis].mean()))


def _compute_median_voxel_size(atlases: Sequence[AlignedAtlas]) -> float:
    grids = [aligned.atlas.grid for aligned in atlases]
    return float(np.median([_average_in_plane(grid.spacing, grid) for grid in grids]))
