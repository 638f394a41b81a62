"""Training patches with spatial and intensity augmentation, so that the network generalises to other scanners."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from fusion_engine.core.bounding_box import expand_bounds
from fusion_engine.imaging.smoothing import smooth_gaussian
from fusion_engine.network.patches import NetworkExample, Patch, make_network_input

# Volume patches are smaller than the anatomy, or the network would learn its position in the patch.
_SLICE_SHAPE, _VOLUME_SHAPE = (1, 96, 96), (24, 24, 48)
_PRIOR_DROPOUT = 0.5  # probability: the network must learn the anatomy, and not only copy the prior
_ERROR_PROBABILITY = 0.3  # of a patch being sampled at an error of the fusion, where there is most to learn
_MAX_BACKGROUND_PRIOR = 0.9  # other patches are sampled around the labels and the voxels with a lower prior
_VOLUME_INTENSITY_SCALE = 0.5  # the strength of the intensity augmentation, relative to that of slices
# Standard deviations, in radians and patch voxels. Larger ones generalise further, but need more training steps.
_ANGLE_2D, _SHEAR_2D, _TRANSLATION_2D = 0.25, 0.06, 8
_ANGLE_3D, _LOG_SCALE_3D, _SHEAR_3D, _TRANSLATION_3D, _DEFORMATION_3D = 0.1, 0.05, 0.04, 5, 1.4
_LOG_GAIN, _OFFSET = 0.15, 0.05  # the same, for intensities in about [0, 1]
_KNOTS_2D, _KNOTS_3D = 6, 5  # per axis of the deformation: more knots make it less smooth
_SLICE_GAPS, _SLICE_SHIFT = (0.7, 1.2), 1  # simulate other slice spacings and misaligned adjacent slices
_DEGRADE_PROBABILITY, _BLUR_SIGMAS, _MAX_NOISE = 0.25, (0.5, 1.2), 0.08  # simulate scans of lower quality
_GAMMA_SHIFT = 0.05  # keeps slightly negative intensities in the domain of the power


class _Strength(NamedTuple):
    """Further standard deviations. The first two are for slices only."""

    log_scale: float
    deformation: float
    log_gamma: float
    log_bias: float


_STANDARD, _STRONG = _Strength(0.12, 1.2, 0.25, 0.12), _Strength(0.17, 3.0, 0.35, 0.2)


class PatchSampler:
    """Samples augmented patches from one labelled example. `is_strong` augments slices more, against overfitting."""

    def __init__(self, example: NetworkExample, is_strong: bool = False) -> None:
        assert example.labels is not None
        self.example, self._strength = example, _STRONG if is_strong and example.slicewise else _STANDARD
        self.annotated = np.ones(len(example.prior), bool) if example.annotated is None else example.annotated
        self._truth = np.equal.outer(range(len(example.prior)), example.labels).astype(np.float32)
        for mask in (example.mask, example.known):
            if mask is not None:
                self._truth *= mask
        foreground = np.argwhere((example.labels > 0) | (example.prior[0] < _MAX_BACKGROUND_PRIOR))
        self._low, self._high = foreground.min(axis=0), foreground.max(axis=0)
        predicted = example.prior.argmax(axis=0)
        is_error = example.labels != predicted * self.annotated[predicted]
        self._errors = np.argwhere(is_error if example.known is None else is_error & example.known).astype(np.int16)
        self._box = expand_bounds(np.column_stack([self._low, self._high]), 1, predicted.shape)
        # A patch with no known voxel, such as an unlabelled slice, would have no gradient.
        self._known_voxels = np.flatnonzero([] if example.known is None else example.known[self._box]).astype(np.uint32)

    def sample_patch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return one patch's input channels and its soft one-hot labels, which are all zero where masked or unknown."""
        example = self.example
        patch = self._sample_slice_geometry(rng) if example.slicewise else self._sample_volume_geometry(rng)
        priors = patch.extract_priors(example) * (rng.random() >= _PRIOR_DROPOUT)
        images = patch.extract_images(example)
        augmented = _augment_intensities(images, self._strength, rng)
        images += (1 if example.slicewise else _VOLUME_INTENSITY_SCALE) * (augmented - images)
        return make_network_input(images, priors), patch.extract_channels(self._truth)

    def _sample_slice_geometry(self, rng: np.random.Generator) -> Patch:
        angle, scale, matrix = rng.normal(0, _ANGLE_2D), rng.lognormal(0, self._strength.log_scale), np.eye(3)
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        matrix[1:, 1:] = scale * rotation @ rng.normal(np.eye(2), _SHEAR_2D)
        matrix[:, 0] = rng.uniform(*_SLICE_GAPS), *rng.normal(0, _SLICE_SHIFT, 2)
        axes = self.example.axes
        center = self._sample_center(_SLICE_SHAPE, rng) + axes[:, 1:] @ rng.normal(0, _TRANSLATION_2D, 2)
        field = _sample_field(_SLICE_SHAPE, _KNOTS_2D, self._strength.deformation, rng)
        return Patch(axes @ matrix, center, _SLICE_SHAPE, field)

    def _sample_volume_geometry(self, rng: np.random.Generator) -> Patch:
        axes, rotation = self.example.axes, Rotation.from_rotvec(rng.normal(0, _ANGLE_3D, 3)).as_matrix()
        matrix = rng.lognormal(0, _LOG_SCALE_3D) * rotation @ rng.normal(np.eye(3), _SHEAR_3D)
        center = self._sample_center(_VOLUME_SHAPE, rng) + axes @ rng.normal(0, _TRANSLATION_3D, 3)
        field = _sample_field(_VOLUME_SHAPE, _KNOTS_3D, _DEFORMATION_3D, rng)
        return Patch(axes @ matrix, center, _VOLUME_SHAPE, field)

    def _sample_center(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Sample a voxel, and return the nearest centre that keeps a patch of `shape` on the labels' bounding box."""
        starts, stops = np.transpose([(axis.start, axis.stop) for axis in self._box])
        if len(self._errors) and rng.random() < _ERROR_PROBABILITY:
            point = self._errors[rng.integers(len(self._errors))]
        elif len(self._known_voxels):
            point = starts + np.unravel_index(rng.choice(self._known_voxels), stops - starts)
        else:
            point = rng.integers(starts, stops)
        middle, to_patch = (self._low + self._high) / 2, np.linalg.inv(self.example.axes)
        max_offset = np.maximum(np.abs(to_patch) @ (self._high - self._low) - shape, 0) / 2
        max_offset[np.equal(shape, 1)] = np.inf  # a 2D patch stays in the sampled voxel's slice
        return middle + self.example.axes @ np.clip(to_patch @ (point - middle), -max_offset, max_offset)


def _sample_field(shape: tuple[int, ...], knot_count: int, std: float, rng: np.random.Generator) -> np.ndarray:
    """Return a smooth random displacement field, with one component for each axis of `shape` longer than 1."""
    sides = [side for side in shape if side > 1]
    field = rng.normal(0, std, (len(sides), *[knot_count] * len(sides))).astype(np.float32)
    for side in sides:
        field = np.tensordot(field, _make_gaussian_basis(knot_count, side), (1, 0))
    return field.reshape(-1, *shape)


@cache
def _make_gaussian_basis(knot_count: int, side: int) -> np.ndarray:
    return np.exp(-((knot_count / 2 * np.subtract.outer(_make_ramp(knot_count), _make_ramp(side))) ** 2))


def _make_ramp(side: int) -> np.ndarray:
    return np.linspace(-1, 1, side, dtype=np.float32) * (side > 1)


def _augment_intensities(images: np.ndarray, strength: _Strength, rng: np.random.Generator) -> np.ndarray:
    """Return `images` with random blur, gamma, gain, bias field, offset and noise."""
    shape = images.shape[1:]
    if rng.random() < _DEGRADE_PROBABILITY:
        sigma = rng.uniform(*_BLUR_SIGMAS)
        images = smooth_gaussian(images, [sigma * (side > 1) for side in shape])
    deviations = [_LOG_GAIN, strength.log_gamma, _OFFSET, *[strength.log_bias] * 3]
    log_gain, log_gamma, offset, *gradients = rng.normal(0, deviations).tolist()
    log_bias = log_gain + sum(gradient * ramp for gradient, ramp in zip(gradients, np.ix_(*map(_make_ramp, shape))))
    # NumPy vectorises exp and log on AVX2, but not the power.
    images = np.exp(np.log(np.maximum(images + _GAMMA_SHIFT, 1e-4)) * math.exp(log_gamma)) - _GAMMA_SHIFT
    images = images * np.exp(log_bias) + offset
    if rng.random() < _DEGRADE_PROBABILITY:
        images += rng.uniform(0, _MAX_NOISE) * rng.standard_normal(images.shape, np.float32)
    return images
