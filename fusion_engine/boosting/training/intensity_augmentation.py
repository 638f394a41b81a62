"""Augment brightness and contrast by as much as they vary within the training images."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import NormalDist
from typing import Self

import numpy as np

from fusion_engine.boosting.maps.buffer import split_evenly
from fusion_engine.boosting.maps.channels import Channels
from fusion_engine.boosting.maps.features import INTENSITY_PREFIXES, RELATIVE_PREFIX
from fusion_engine.boosting.maps.intensity import estimate_intensity_scale
from fusion_engine.boosting.training.augmentation import sample_latin_hypercube
from fusion_engine.boosting.training.preparation import PreparedPart

_TILE_SIDE = 96  # in working pixels; trades the number of measurements against their precision
_CHANNEL_LOG_GAIN_STD = 0.1  # each channel also varies independently, as with focus and noise
_MIN_PIXELS = 30  # of a label in a tile, for a stable median
_MIN_TILES = 4  # for a standard deviation
_CONTRAST_RANGE, _SHIFT_RANGE = (0.1, 0.7), (0.02, 0.5)  # always some augmentation, but never extreme
_MAX_QUADRANT_CONTRAST, _MAX_QUADRANT_SHIFT = 0.4, 0.3  # an empty quadrant would give extreme values
_MAX_QUADRANT_PARTS = 8  # bounds the time

# The feature value, in units of its softsign scale, that each uint8 value encodes.
_SOFTSIGN = (np.arange(256) - 127.5) / 128
_INVERSE_SOFTSIGN = _SOFTSIGN / (1 - np.abs(_SOFTSIGN))


@dataclass(frozen=True)
class IntensityAugmentation:
    """A distribution of intensity gains and offsets, applied to the uint8 channels by lookup tables."""

    channels: Channels
    contrast: float  # standard deviation of the log gain
    shift: float  # standard deviation of the offset, in units of the intensity spread

    @classmethod
    def from_examples(cls, examples: Sequence[PreparedPart], channels: Channels) -> Self:
        """Estimate how the first label's intensity, and its contrast to the most distinct label, vary across tiles."""
        medians = []
        for example in examples:
            depth, *sides = example.valid_mask.shape
            for tile in product([depth // 2], *(split_evenly(side, _TILE_SIDE) for side in sides)):
                members = (example.label_fractions[:, *tile] > 127) & example.valid_mask[tile]
                values = _INVERSE_SOFTSIGN[example.volumes[0][tile]] * channels.softsign_scales[0, 0]
                medians.append([np.median(values[m]) if m.sum() >= _MIN_PIXELS else np.nan for m in members])
        first, *others = np.array(medians).T
        gaps = [np.abs(other - first)[np.isfinite(other - first)] for other in others]
        widest = max(gaps, key=lambda gap: np.median(gap) if len(gap) >= _MIN_TILES else 0)
        contrast = np.log(widest + 0.01).std() if len(widest) >= _MIN_TILES else 0
        shift = np.nanstd(first) if np.isfinite(first).sum() >= _MIN_TILES else 0
        return cls(channels, np.clip(contrast, *_CONTRAST_RANGE), np.clip(shift, *_SHIFT_RANGE))

    @classmethod
    def from_quadrants(cls, examples: Sequence[PreparedPart], channels: Channels) -> Self:
        """Estimate how the normalisation depends on the field of view, by normalising each quadrant alone."""
        scales = []
        for example in examples[:_MAX_QUADRANT_PARTS]:
            values = _INVERSE_SOFTSIGN[example.volumes[0][:1, ::2, ::2]] * channels.softsign_scales[0, 0]
            for quadrant in product(*(split_evenly(side, -(-side // 2)) for side in values.shape[1:])):
                scales.append(estimate_intensity_scale([values[:, *quadrant].reshape(1, -1)])[0])
        centers, spreads = np.transpose(scales)
        contrast, shift = np.median(np.abs(np.log(spreads))), np.median(np.abs(centers))
        return cls(channels, min(contrast, _MAX_QUADRANT_CONTRAST), min(shift, _MAX_QUADRANT_SHIFT))

    def sample_tables(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return (count, channel, 256) lookup tables, each for a random gain and offset."""
        scales = self.channels.softsign_scales.ravel()
        names = self.channels.names[: len(scales)]
        scaled = np.array([not name.startswith(RELATIVE_PREFIX) for name in names])
        shifted = np.array([name.startswith(INTENSITY_PREFIXES) for name in names])
        gain, offset = np.vectorize(NormalDist().inv_cdf)(sample_latin_hypercube(count, 2, rng)).T[..., None]
        channel_gain = rng.normal(0, _CHANNEL_LOG_GAIN_STD, (count, len(scales)))
        values = np.exp(scaled * (self.contrast * gain + channel_gain))[..., None] * _INVERSE_SOFTSIGN
        values += (shifted * self.shift * offset / scales)[..., None]
        return (128 + 128 * values / (1 + np.abs(values))).astype(np.uint8)
