"""Sample windows of the training images, and perturb them in harmless and in harmful ways."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.intensity import estimate_intensity_scale, sample_intensities

_ZOOM, _HARMLESS_ZOOM = 4, 1.25
_BLUR, _HARMLESS_BLUR = 10, 2  # the factor by which a window is downsampled, and then upsampled again
_NOISE, _HARMLESS_NOISE = 0.7, 0.08  # standard deviations, in units of the intensity spread
_GAIN, _HARMLESS_GAIN = 3, 1.4


class Variant(NamedTuple):
    """A (channel, y, x) window, and the (channel, 2) intensity center and spread of the image that it stands for."""

    planes: np.ndarray
    scale: np.ndarray

    @classmethod
    def from_planes(cls, planes: np.ndarray) -> "Variant":
        return cls(planes, estimate_intensity_scale([sample_intensities(planes)]))


@dataclass(frozen=True, eq=False)
class Window:
    """A square of `side` pixels around `center` (z, y, x), moved inside its example, whose intensity scale is given."""

    example: Example
    center: tuple[int, ...]
    side: int
    scale: np.ndarray

    def crop_example(self, zoom: float = 1, z_radius: int = 0) -> Example:
        """Return the part of the example that fills the window when it is magnified by `zoom`."""
        side = round(self.side / zoom)
        lengths, shape = (2 * z_radius + 1, side, side), self.example.channels.shape[1:]
        starts = (max(0, min(at - length // 2, size - length)) for at, length, size in zip(self.center, lengths, shape))
        z, y, x = (slice(start, start + length) for start, length in zip(starts, lengths))
        return self.example.crop((z, y, x))

    def read_variant(self, zoom: float = 1) -> Variant:
        planes = self.crop_example(zoom).channels[:, 0].astype(np.float32)
        return Variant(planes if zoom == 1 else _resize_planes(planes, np.multiply(planes.shape[1:], zoom)), self.scale)

    def list_harmless_variants(self, sign: int, rng: np.random.Generator) -> list[Variant]:
        """Vary the window as images of one experiment vary. `sign` gives the direction of the gain and the zoom."""
        planes, scale = self.read_variant()
        return [
            Variant.from_planes(planes),
            Variant(planes, scale * np.array([1, _HARMLESS_GAIN**sign], np.float32)),
            Variant(_blur_planes(planes, _HARMLESS_BLUR), scale),
            Variant(planes + _sample_noise(planes.shape, _HARMLESS_NOISE * scale[:, 1], rng), scale),
            self.read_variant(_HARMLESS_ZOOM**sign),
        ]

    def get_harmful_variants(self, is_absolute: bool, rng: np.random.Generator) -> dict[str, Variant]:
        """Return a variant per cause. `is_absolute` says that the model does not normalise each image."""
        planes, scale = self.read_variant()
        center, noise = scale[:, :1, None], _sample_noise(planes.shape, _NOISE * scale[:, 1], rng)
        gains = {"brighter": _GAIN, "darker": 1 / _GAIN} if is_absolute else {}
        return {
            "inverted": Variant(2 * center - planes, scale),
            "zoomed_in": self.read_variant(_ZOOM),
            "zoomed_out": self.read_variant(1 / _ZOOM),
            "blank": Variant.from_planes(center + noise * (_HARMLESS_NOISE / _NOISE)),
            "blurred": Variant(_blur_planes(planes, _BLUR), scale),
            "noisy": Variant.from_planes(planes + noise),
        } | {cause: Variant(gain * planes, scale) for cause, gain in gains.items()}


def sample_centers(
    examples: Sequence[Example], label_count: int, count: int, rng: np.random.Generator
) -> list[tuple[int, tuple[int, ...]]]:
    """Return `count` pairs of an example index and a labelled (z, y, x) pixel, cycling through examples and labels."""
    indices = np.resize(rng.permutation(len(examples)), count).tolist()
    labels = np.resize(np.roll(np.arange(label_count), -1), count).tolist()
    return [(index, _sample_pixel(examples[index], label, rng)) for index, label in zip(indices, labels)]


def _sample_pixel(example: Example, label: int, rng: np.random.Generator) -> tuple[int, ...]:
    """Return a random pixel of `label`, or the center of an example that has none."""
    assert example.labels is not None
    for z in rng.permutation(len(example.labels)).tolist():
        is_label = (example.labels[z] == label) & (True if example.mask is None else example.mask[z])
        if len(rows := np.flatnonzero(is_label.any(axis=1))):
            y = int(rng.choice(rows))
            return z, y, int(rng.choice(np.flatnonzero(is_label[y])))
    return tuple(size // 2 for size in example.labels.shape)


def _resize_planes(planes: np.ndarray, shape: Sequence[float] | np.ndarray) -> np.ndarray:
    height, width = (max(1, round(size)) for size in shape)
    return np.array([Image.fromarray(plane).resize((width, height), Image.Resampling.BICUBIC) for plane in planes])


def _blur_planes(planes: np.ndarray, factor: float) -> np.ndarray:
    return _resize_planes(_resize_planes(planes, np.divide(planes.shape[1:], factor)), planes.shape[1:])


def _sample_noise(shape: tuple[int, ...], deviations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(rng.standard_normal(shape, np.float32) * deviations[:, None, None])
