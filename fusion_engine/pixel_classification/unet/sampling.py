"""Augmented training patches from labelled images or scribbles."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.features import downsample_blocks
from fusion_engine.boosting.maps.intensity import estimate_intensity_scale
from fusion_engine.boosting.prediction.blocks import scale_slice
from fusion_engine.imaging.resampling import resample_volumes
from fusion_engine.pixel_classification.unet.inputs import normalize_intensities, sample_stack
from fusion_engine.pixel_classification.unet.model import NetworkSettings
from fusion_engine.runtime.buffers import round_up
from fusion_engine.runtime.pool import map_parallel

_PATCH_SHAPE = {True: (1, 96, 96), False: (16, 48, 48)}  # by `slicewise`, in working pixels
_MIN_SIDE, _SIDE_MULTIPLE = 32, 16  # of the patches of a small image, which suit two levels and any level count
_MIN_OVERLAP = 0.7  # a center is this fraction of a half side inside the image, so that the image's edges vary too
_CANDIDATE_COUNT = 20_000  # patch centers per label; bounds their memory
_BALANCED_PROBABILITY = 0.5  # of drawing a patch's label uniformly instead of by its area, for rare labels
_WARP_PROBABILITY = 0.5  # the other patches are only mirrored or transposed, and so as sharp as a new image
_LOG_SCALE, _SHEAR = 0.2, 0.06  # standard deviations of the spatial augmentation
_LOG_GAIN, _OFFSET, _CHANNEL_FRACTION = 0.25, 0.25, 0.4  # the same for intensities, and each channel's own share
_CURVATURE, _CROSSTALK = 0.2, 0.25  # the same for the contrast of bright against dark, and for mixing of the channels
_NOISE_PROBABILITY, _MAX_NOISE = 0.3, 0.3


class Batch(NamedTuple):
    """Patches as (item, channel or label, z, y, x) arrays."""

    images: np.ndarray
    truth: np.ndarray  # the fraction of each label, which is 0 for all labels at an unlabelled pixel
    annotated: np.ndarray  # (item, label)


class _PatchCenters:
    """A sample of the labelled pixels of each label, as rows of (example index, z, y, x)."""

    def __init__(self, examples: Sequence[Example], label_count: int) -> None:
        counts = np.sum([example.count_labels(label_count) for example in examples], axis=0)
        rates, rng = (
            np.minimum(_CANDIDATE_COUNT / np.maximum(counts, 1), 1).astype(np.float32),
            np.random.default_rng(0),
        )
        rows = []
        for index, example in enumerate(examples):
            assert example.labels is not None
            for z, labels in enumerate(example.labels):
                is_sampled = rng.random(labels.shape, np.float32) < rates[labels]
                y, x = np.nonzero(is_sampled if example.mask is None else is_sampled & example.mask[z])
                rows.append(np.column_stack(np.broadcast_arrays(labels[y, x], index, z, y, x)))
        table = np.vstack(rows)
        self._rows = [table[table[:, 0] == label, 1:] for label in range(label_count)]
        is_present = counts > 0
        self._weights = _BALANCED_PROBABILITY * is_present / is_present.sum()
        self._weights += (1 - _BALANCED_PROBABILITY) * counts / counts.sum()

    def sample_center(self, rng: np.random.Generator) -> np.ndarray:
        rows = self._rows[rng.choice(len(self._rows), p=self._weights)]
        return rows[rng.integers(len(rows))]


class PatchSource:
    """Training examples, with the statistics that the networks of all settings share."""

    def __init__(self, examples: Sequence[Example], label_count: int) -> None:
        self.examples, self.label_count, self.centers = examples, label_count, _PatchCenters(examples, label_count)
        samples = [sample_stack(example.crop_slices, example.channels.shape[1]) for example in examples]
        self.scales = list(map(estimate_intensity_scale, samples))  # of each example
        self.scale = estimate_intensity_scale(list(chain.from_iterable(samples)))  # of all together
        self._images = {1: [example.channels for example in examples]}

    def get_images(self, step: int) -> list[np.ndarray]:
        """Return the examples' channels on the working grid of `step`, which are computed once."""
        if step not in self._images:
            self._images[step] = map_parallel(partial(_downsample_stack, step=step), self.examples)
        return self._images[step]


class PatchSampler:
    """Samples the patches of one network."""

    def __init__(self, source: PatchSource, settings: NetworkSettings) -> None:
        self.source, self._settings, self._images = source, settings, source.get_images(settings.step)
        (depth, *sides), largest = _PATCH_SHAPE[settings.slicewise], max(max(i.shape[2:]) for i in self._images)
        self.shape = depth, *(min(side, round_up(max(largest, _MIN_SIDE), _SIDE_MULTIPLE)) for side in sides)

    def sample_batch(self, patch_count: int, rng: np.random.Generator) -> Batch:
        return Batch(*map(np.stack, zip(*(self._sample_patch(rng) for _ in range(patch_count)))))

    def _sample_patch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        index, z, *pixel = self.source.centers.sample_center(rng).tolist()
        example, stack, settings = self.source.examples[index], self._images[index], self._settings
        matrix, box = self._sample_geometry(np.divide(pixel, settings.step), stack.shape[2:], rng)
        slices = self._sample_slices(z, stack.shape[1], rng)
        images = resample_volumes(stack[:, slices, *box], matrix, (len(slices), *self.shape[1:]))
        images = normalize_intensities(images, self.source.scales[index] if settings.normalise else self.source.scale)
        if settings.jitter:
            _augment_intensities(images, rng)
        truth = self._extract_truth(example, np.array([z]) if settings.slicewise else slices, box, matrix)
        annotated = np.ones(self.source.label_count, bool) if example.annotated is None else example.annotated
        return images.reshape(-1, *self.shape), truth, annotated

    def _sample_geometry(
        self, pixel: np.ndarray, sides: tuple[int, ...], rng: np.random.Generator
    ) -> tuple[np.ndarray, tuple[slice, ...]]:
        """Return the 4×4 transform from a patch around `pixel` to its bounding box in the image, and that box."""
        middle, linear = (np.array(self.shape[1:]) - 1) / 2, np.eye(2)
        is_interpolated = self._settings.augment and rng.random() < _WARP_PROBABILITY
        if self._settings.augment:
            linear = rng.permutation(linear) * rng.choice([-1, 1], 2)
        if is_interpolated:
            angle = rng.uniform(0, np.pi / 2)
            rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
            linear = rng.lognormal(0, _LOG_SCALE) * rotation @ rng.normal(linear, _SHEAR)
        last = np.subtract(sides, 1)
        margin = np.minimum(middle, last / 2) * _MIN_OVERLAP
        center = np.clip(pixel + linear @ rng.uniform(-middle, middle), margin, last - margin)
        if not is_interpolated:
            center = np.rint(center - middle) + middle
        radius = np.abs(linear) @ middle
        low, high = np.maximum(np.floor(center - radius), 0).astype(int), np.ceil(center + radius).astype(int) + 1
        matrix = np.eye(4)
        matrix[1:3, 1:3], matrix[1:3, 3] = linear, center - low - linear @ middle
        return matrix, tuple(map(slice, low.tolist(), np.minimum(high, sides).tolist()))

    def _sample_slices(self, z: int, depth: int, rng: np.random.Generator) -> np.ndarray:
        """Return the indices of the slices that a patch at slice `z` reads."""
        if self._settings.slicewise:
            indices = z + np.array(self._settings.slice_offsets)
        else:
            count = self.shape[0]
            indices = np.clip(z - rng.integers(count), 0, max(0, depth - count)) + np.arange(count)
        return np.clip(indices, 0, depth - 1)[:: rng.choice([-1, 1]) if self._settings.augment else 1]

    def _extract_truth(
        self, example: Example, slices: np.ndarray, box: tuple[slice, ...], matrix: np.ndarray
    ) -> np.ndarray:
        assert example.labels is not None
        step = self._settings.step
        rows, columns = (scale_slice(axis, step) for axis in box)
        region = slices, rows, columns
        indicators = np.equal.outer(
            np.arange(self.source.label_count, dtype=example.labels.dtype), example.labels[region]
        )
        if example.mask is not None:
            indicators &= example.mask[region]
        # The zero border gives the pixels outside the image no label.
        fractions = np.pad(downsample_blocks(indicators, step), [(0, 0), (0, 0), (1, 1), (1, 1)])
        shifted = matrix.copy()
        shifted[1:3, 3] += 1
        return resample_volumes(fractions, shifted, self.shape)


def _downsample_stack(example: Example, step: int) -> np.ndarray:
    """Downsample one slice at a time, which bounds the temporary arrays."""
    return np.stack([downsample_blocks(planes, step) for planes in example.channels.swapaxes(0, 1)], axis=1)


def _augment_intensities(images: np.ndarray, rng: np.random.Generator) -> None:
    """Apply random crosstalk, contrast, gain, offset and noise to (channel, z, y, x) `images`, in place."""
    if (count := len(images)) > 1:
        images[:] = np.tensordot(rng.normal(np.eye(count), _CROSSTALK / count**0.5).astype(np.float32), images, 1)
    images += rng.normal(0, _CURVATURE) * np.abs(images)
    deviations = np.array([_LOG_GAIN, _OFFSET])
    changes = rng.normal(0, deviations) + rng.normal(0, _CHANNEL_FRACTION * deviations, (len(images), 2))
    log_gain, offset = changes.T[..., None, None, None].astype(np.float32)
    images *= np.exp(log_gain)
    images += offset
    if rng.random() < _NOISE_PROBABILITY:
        images += rng.uniform(0, _MAX_NOISE) * rng.standard_normal(images.shape, np.float32)
