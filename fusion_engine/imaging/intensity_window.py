"""CT intensities in Hounsfield units (HU): their detection, and a window that stretches soft tissue."""

from dataclasses import replace

import numpy as np

from fusion_engine.core.images import Image, Scan
from fusion_engine.imaging.intensity import map_intensities, sample_voxels

# Soft tissue spans a tenth of the range from air to bone, and gets half of the window. The map is invertible
# between its outer knots, and keeps 0 HU at 0.
_HOUNSFIELD_KNOTS = (-4096.0, -1024.0, -200.0, 200.0, 1200.0, 32768.0)
_WINDOW_KNOTS = (-350.0, -310.0, -200.0, 200.0, 420.0, 1200.0)
_AIR_RANGE, _TISSUE_RANGE = (-1100, -800), (-150, 150)  # HU
_MIN_AIR_FRACTION, _MIN_TISSUE_FRACTION = 0.002, 0.4  # of all voxels, and of those denser than lung
_LUNG_LIMIT = -500  # HU


def has_hounsfield_units(image: Image) -> bool:
    """Return whether `image` has air near −1000, and its denser voxels are largely soft tissue near 0."""
    samples = sample_voxels(image.voxels)
    air_count, tissue_count = (
        np.sum((low <= samples) & (samples <= high)) for low, high in (_AIR_RANGE, _TISSUE_RANGE)
    )
    has_air = air_count >= _MIN_AIR_FRACTION * len(samples)
    return bool(has_air and tissue_count > _MIN_TISSUE_FRACTION * np.sum(samples > _LUNG_LIMIT))


def apply_ct_window(scan: Scan) -> Scan:
    """Return `scan` with its first modality mapped from Hounsfield units to the window."""
    voxels = np.array(scan.image.voxels, np.float32, order="C")
    map_intensities(voxels, _HOUNSFIELD_KNOTS, _WINDOW_KNOTS)
    return replace(scan, channels=(replace(scan.image, voxels=voxels), *scan.channels[1:]))


def invert_ct_window(voxels: np.ndarray) -> None:
    """Convert C-contiguous float32 `voxels` in place, from the window to Hounsfield units."""
    map_intensities(voxels, _WINDOW_KNOTS, _HOUNSFIELD_KNOTS)
