"""The network's input: normalised intensities on the working grid."""

import numpy as np

from fusion_engine.boosting.maps.intensity import estimate_intensity_scale, sample_intensities, select_slices
from fusion_engine.boosting.prediction.passes import ReadSlices

_GAIN = 3  # gives the spread of typical images a standard deviation near 1
_MAX_MAGNITUDE = 16  # bounds the effect of a hot pixel on its receptive field


def sample_stack(read: ReadSlices, depth: int) -> list[np.ndarray]:
    """Return (channel, pixel) intensity samples from a few slices of a stack."""
    return [sample_intensities(*read(z, z + 1).get_slice(0)) for z in select_slices(depth)]


def estimate_stack_scale(read: ReadSlices, depth: int) -> np.ndarray:
    """Return the (channel, 2) intensity center and spread of a stack."""
    return estimate_intensity_scale(sample_stack(read, depth))


def normalize_intensities(channels: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return float32 (channel, z, y, x) `channels`, with the center and spread of `scale` removed."""
    center, spread = scale.T[..., None, None, None]
    normalized = np.subtract(channels, center, dtype=np.float32)
    normalized *= _GAIN / spread
    return np.clip(normalized, -_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=normalized)
