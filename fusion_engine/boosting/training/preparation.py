"""Convert as much of the examples as fits in memory, with augmented copies, to the working grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.buffer import split_evenly
from fusion_engine.boosting.maps.channels import Channels
from fusion_engine.boosting.maps.features import downsample_blocks, list_feature_names
from fusion_engine.boosting.maps.intensity import estimate_intensity_scale, sample_intensities, select_slices
from fusion_engine.boosting.model.model import create_initial_estimates
from fusion_engine.boosting.settings import BoostSettings
from fusion_engine.boosting.training.augmentation import augment_example, sample_latin_hypercube
from fusion_engine.core.geometry import Box
from fusion_engine.runtime.pool import map_parallel

_STATE_BYTES = 800_000_000  # memory for the channels, labels and scores of all parts and their copies
_AUGMENTED_PIXELS, _MAX_COPIES = 5_000_000, 3  # bound the time of augmentation; one copy is always made
_AUGMENTED_SLICES = 16  # a deeper stack gets several independent transforms
_MAX_PART_SHAPE = (64, 1024, 1024)  # in working pixels; bounds the temporary arrays
_SAMPLED_PART_SHAPE = (16, 256, 256)  # if the examples do not all fit: smaller parts give more variety
_CALIBRATION_PARTS, _CALIBRATION_SIDE = 6, 256  # bound the time to estimate the softsign scales
_VOLUMES_PER_LEVEL = 3  # for each label: two branches and an estimate

type _ScaledExample = tuple[Example, np.ndarray]  # with its intensity scale


@dataclass(frozen=True, eq=False)
class PreparedPart:
    """Part of an example on the working grid."""

    volumes: list[np.ndarray]  # the cascade's state
    label_fractions: np.ndarray  # (label, z, y, x): each label's fraction of a pixel, scaled to 0-255
    valid_mask: np.ndarray
    active: np.ndarray | None  # the pixels to score; None for all
    annotated: np.ndarray | None = None  # as in `Example`
    eligible: np.ndarray | None = None  # the pixels that may get a pseudo-label; None for all

    def get_known_mask(self, label: int) -> np.ndarray:
        """Return the mask of the pixels that are known to have `label` or known not to have it."""
        if self.annotated is None or self.annotated[label]:
            return self.valid_mask
        return self.valid_mask & (self.label_fractions[0] == 0)


def _select_parts(
    examples: Sequence[Example], label_count: int, step: int, capacity: int, seed: int
) -> list[tuple[int, Box]]:
    """Return the labelled parts as (example index, box): above `capacity` pixels, a random subset with every label."""
    fits = sum(example.channels[0].size for example in examples) <= capacity
    max_shape = np.multiply(_MAX_PART_SHAPE if fits else _SAMPLED_PART_SHAPE, (1, step, step)).tolist()
    parts = [
        (index, box)
        for index, example in enumerate(examples)
        for box in product(*map(split_evenly, example.channels.shape[1:], max_shape))
        if example.mask is None or example.mask[box].any()
    ]
    selected, seen = [], np.zeros(label_count, bool)
    for index, box in (parts[i] for i in np.random.default_rng(seed).permutation(len(parts))):
        present = examples[index].crop(box).count_labels(label_count) > 0
        if capacity > 0 or (present & ~seen).any():
            selected.append((index, box))
            capacity -= examples[index].channels[0][box].size
            seen |= present
    return selected


def downsample_labels(example: Example, label_count: int, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's fraction (0-255) of the valid voxels per working pixel, and the mask of pixels with any."""
    assert example.labels is not None
    indices, mask = example.labels, np.True_ if example.mask is None else example.mask
    amounts = np.stack([downsample_blocks((indices == label) & mask, step) for label in range(label_count)])
    total = amounts.sum(axis=0)
    amounts *= 255 / np.maximum(total, np.float32(1e-6))
    return np.rint(amounts).astype(np.uint8), total > 0


def estimate_scales(examples: Sequence[Example], normalize: bool) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the intensity scale to use for each example, and the scale of all examples together."""
    samples = [[sample_intensities(*e.get_slice(z)) for z in select_slices(e.channels.shape[1])] for e in examples]
    common = estimate_intensity_scale([sample[:, :: len(examples)] for group in samples for sample in group])
    return [estimate_intensity_scale(group) if normalize else common for group in samples], common


def _compute_capacity(image_channels: int, label_count: int, step: int, settings: BoostSettings) -> int:
    """Return the number of image pixels that fit in memory together with one augmented copy."""
    channels = image_channels * len(list_feature_names(settings.features, step))
    volumes = channels + (1 + _VOLUMES_PER_LEVEL * settings.level_count) * label_count
    return _STATE_BYTES // volumes // (1 + settings.augment) * step**2


def _plan_copies(parts: list[_ScaledExample], capacity: int, step: int) -> list[_ScaledExample]:
    """Return the sub-stacks of `parts` to augment, repeated as often as the limits allow."""
    pixel_count = sum(part.channels[0].size for part, _ in parts)
    copies = min(_MAX_COPIES, _AUGMENTED_PIXELS * step**2 // pixel_count, 2 * capacity // pixel_count - 1)
    return [
        (part.crop((slices, slice(None), slice(None))), scale)
        for part, scale in parts * max(1, copies)
        for slices in split_evenly(part.channels.shape[1], _AUGMENTED_SLICES)
    ]


def _crop_calibration_region(part: Example, step: int) -> Example:
    """Return the centre of the middle slice."""
    return part.crop_center(_CALIBRATION_SIDE * step).map_arrays(lambda a: a[..., a.shape[-3] // 2, None, :, :])


def prepare_examples(
    examples: Sequence[Example], label_count: int, settings: BoostSettings
) -> tuple[list[PreparedPart], Channels, np.ndarray]:
    """Return the parts to train on, the channel parameters and the common intensity scale."""
    step = settings.step or 1
    scales, common = estimate_scales(examples, settings.normalise)
    capacity = _compute_capacity(len(examples[0].channels), label_count, step, settings)
    selected = _select_parts(examples, label_count, step, capacity, settings.seed)
    originals = [(examples[index].crop(box), scales[index]) for index, box in selected]
    centers = [(_crop_calibration_region(part, step), scale) for part, scale in originals[:_CALIBRATION_PARTS]]
    channels = Channels.from_examples(centers, step, settings.features, settings.has_superpixels)
    copies = _plan_copies(originals, capacity, step) if settings.augment else []
    rng = np.random.default_rng(settings.seed)
    zoom, sharpness = sample_latin_hypercube(len(copies), 2, rng).T

    def prepare_part(part_index: int) -> PreparedPart:
        part, scale = (copies + originals)[part_index]
        if part_index < len(copies):
            part_rng = np.random.default_rng([settings.seed, part_index])
            part = augment_example(part, zoom[part_index], sharpness[part_index], part_rng)
        fractions, valid_mask = downsample_labels(part, label_count, step)
        state = channels.compute_volumes(part.channels, scale)
        state += create_initial_estimates(part.prior, valid_mask.shape, label_count, step, settings.normalise_scores)
        return PreparedPart(state, fractions, valid_mask, None if part.prior is None else valid_mask, part.annotated)

    return map_parallel(prepare_part, range(len(copies) + len(originals))), channels, common
