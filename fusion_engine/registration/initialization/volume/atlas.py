"""The summary of a volume atlas that initialisation uses."""

from dataclasses import dataclass, replace

import numpy as np

from fusion_engine.core.images import Image, Scan
from fusion_engine.imaging.intensity import estimate_mode
from fusion_engine.imaging.resampling import resize_volumes
from fusion_engine.registration.affines import compute_box_around
from fusion_engine.registration.initialization.features import Features, compute_features

_MARGIN, _MIN_MARGIN_VOXELS = 0.25, 8  # a fraction of the labels' mean extent: includes the edges around the labels
_CONTEXT_SCALE = 5  # the size of the coarse crop relative to the fine one: more context, against less detail
_MAX_COARSE_VOXELS, _MAX_FINE_VOXELS = 9000, 100_000  # bound the cost of the search and of the refinement
_MIN_COARSE_STEP, _MIN_FINE_STEP = 2.4, 1.6  # scan voxels per feature voxel: averages out noise
_MIN_BLANK_FRACTION = 0.05  # a value that fills this fraction of the fine crop is an erased background


@dataclass(frozen=True, eq=False)
class FeatureCrop:
    """The features of a box around an atlas's labels."""

    features: Features
    pixel_size: float  # millimetres


@dataclass(frozen=True, eq=False)
class VolumeAtlas:
    """An atlas's features at two resolutions."""

    centroid: np.ndarray  # of the labels, in LPS
    coarse: FeatureCrop  # includes the surroundings
    fine: FeatureCrop  # the labels and a margin
    labeled: np.ndarray  # the labelled fraction of each voxel of `fine`
    foreground: np.ndarray  # the fraction of each voxel of `fine` that was not erased, as by skull stripping
    subject: str | None
    phase: str | None

    def to_structural(self) -> "VolumeAtlas":
        coarse, fine = (replace(crop, features=crop.features.to_structural()) for crop in (self.coarse, self.fine))
        return replace(self, coarse=coarse, fine=fine)


def summarize_volume(scan: Scan) -> VolumeAtlas:
    """Summarise a `scan` that has at least one labelled voxel."""
    assert scan.labels is not None
    grid, label_mask = scan.grid, scan.labels.indices != 0
    row_counts = label_mask.sum(axis=2, dtype=np.int32)
    profiles = row_counts.sum(axis=1), row_counts.sum(axis=0), label_mask.sum(axis=(0, 1), dtype=np.int32)
    centroid = np.array([np.arange(len(profile)) @ profile / profile.sum() for profile in profiles])
    first, last = np.transpose([np.flatnonzero(profile)[[0, -1]] for profile in profiles])
    voxel_size = float(np.cbrt(grid.voxel_volume))
    extent = (last - first + 1) * grid.spacing
    radius = extent / 2 + max(_MARGIN * extent.mean(), _MIN_MARGIN_VOXELS * voxel_size)
    box, coarse_box = (compute_box_around(grid, (first + last) / 2, size) for size in (radius, _CONTEXT_SCALE * radius))
    image = scan.image.crop(box)
    mode, fraction = estimate_mode(image.voxels)
    foreground_mask = (image.voxels != mode) | label_mask[box] | (fraction < _MIN_BLANK_FRACTION)
    fine = _compute_feature_crop(image, _MAX_FINE_VOXELS, _MIN_FINE_STEP * voxel_size)
    coarse = _compute_feature_crop(scan.image.crop(coarse_box), _MAX_COARSE_VOXELS, _MIN_COARSE_STEP * voxel_size)
    labeled, foreground = (
        resize_volumes(mask, fine.features.grid.shape) for mask in (label_mask[box], foreground_mask)
    )
    return VolumeAtlas(grid.to_world(centroid), coarse, fine, labeled, foreground, scan.subject, scan.phase)


def _compute_feature_crop(image: Image, max_voxels: int, min_pixel_size: float) -> FeatureCrop:
    pixel_size = max(float(np.cbrt(image.voxels.size * image.grid.voxel_volume / max_voxels)), min_pixel_size)
    return FeatureCrop(compute_features(image, pixel_size, slicewise=False), pixel_size)
