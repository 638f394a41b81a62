"""Intensity normalisation: match a warped atlas's histogram and bias field to the target's."""

import numpy as np

from fusion_engine.core.geometry import compute_index_matrix
from fusion_engine.imaging.intensity import estimate_robust_range, match_in_place, sample_voxels
from fusion_engine.imaging.resampling import resample_axis_aligned
from fusion_engine.imaging.similarity import compute_nmi
from fusion_engine.imaging.smoothing import smooth_relative
from fusion_engine.registration.target import TargetCrop

_BIAS_SIGMA = 0.15  # fraction of the box size: too wide for the bias field to follow anatomy
_MAX_BRIGHTNESS = 2  # robust ranges: limits the effect of bright outliers on the bias field
_BRIGHTNESS_FLOOR = 0.03  # fraction of the robust range: keeps the gain near 1 where both images are dark


class IntensityNormalizer:
    """Normalises atlas images to one modality of the target.

    `histogram_mask` selects the voxels of `target.lattice` whose histograms are matched.
    """

    def __init__(self, target: TargetCrop, modality: int, histogram_mask: np.ndarray) -> None:
        self._lattice, self._slicewise = target.lattice, target.slicewise
        self._to_lattice = compute_index_matrix(target.grid, target.lattice_grid)
        self._weight = target.valid_mask[target.lattice].astype(np.float32)
        self._valid_indices, self._indices = sample_voxels(np.flatnonzero(self._weight)), np.flatnonzero(histogram_mask)
        reference = np.ascontiguousarray(target.voxels[modality][target.lattice])
        self._black_level = estimate_robust_range(reference.take(self._valid_indices))[0]
        self._reference = reference.take(self._indices) - self._black_level
        self._brightness = self._estimate_brightness(reference)

    def _estimate_brightness(self, samples: np.ndarray) -> np.ndarray:
        """Return the local mean intensity of the lattice's `samples`, in robust ranges."""
        low, high = estimate_robust_range(samples.take(self._valid_indices))
        scaled = ((samples - low) / (high - low)).clip(0, _MAX_BRIGHTNESS)
        return smooth_relative(scaled * self._weight, _BIAS_SIGMA, self._slicewise) + _BRIGHTNESS_FLOOR

    def normalize_image(self, image: np.ndarray, out: np.ndarray) -> float:
        """Write the normalised `image` to `out`, and return its NMI with the target. Overwrites `image`."""
        samples = np.ascontiguousarray(image[self._lattice])
        gain = self._brightness / self._estimate_brightness(samples)
        atlas_samples, unbiased_reference = samples.take(self._indices), self._reference / gain.take(self._indices)
        match_in_place(image, atlas_samples, unbiased_reference)
        image *= resample_axis_aligned(gain, self._to_lattice, image.shape)
        np.add(image, self._black_level, out=out)
        return compute_nmi(atlas_samples, unbiased_reference)

    def measure_similarity(self, image: np.ndarray) -> float:
        """Return the NMI with the target of an `image` that needs no normalisation."""
        return compute_nmi(image[self._lattice].take(self._indices), self._reference)
