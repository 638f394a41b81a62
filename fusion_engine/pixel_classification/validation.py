"""Hold out part of the training labels, and score learners on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import isqrt

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.core.geometry import Box
from fusion_engine.pixel_classification.learners import Learner, fix_intensity_scale, predict_example
from fusion_engine.pixel_classification.unet.inputs import estimate_stack_scale
from fusion_engine.runtime.pool import map_parallel

_FOLD_COUNT = 4  # one fold is held out; with fewer images than this, it is a part of each
_MAX_IMAGES, _MAX_DEPTH, _MAX_PIXELS = 8, 12, 4_000_000  # of the scored regions; bound the time of a validation
_MIN_LABELLED_SLICES = 8  # a stack with fewer is divided in plane
_MIN_FRACTION, _MAX_FRACTION = 0.02, 0.6  # of a label's pixels are held out: enough to score, and enough to learn


@dataclass(frozen=True, eq=False)
class Holdout:
    """The training examples without the held-out labels, and regions whose masks select only those labels."""

    training: list[Example]
    regions: list[Example]
    scales: list[np.ndarray]  # per region, the intensity scale of its whole image

    def compute_jaccard(self, learner: Learner) -> np.ndarray:
        """Return the Jaccard index of each label index; NaN for a label that no region has."""
        label_count = len(learner.values)

        def count_pixels(region: Example, scale: np.ndarray) -> np.ndarray:
            assert region.labels is not None
            scored = ... if region.mask is None else region.mask
            slab = predict_example(fix_intensity_scale(learner, scale), replace(region, mask=None), False)
            truth, predicted = region.labels[scored].ravel(), slab.label_indices[scored].ravel()
            if region.annotated is not None:
                predicted = predicted * region.annotated[predicted]
            return np.array(
                [np.bincount(a, minlength=label_count) for a in (truth[truth == predicted], truth, predicted)]
            )

        counts = map_parallel(lambda pair: count_pixels(*pair), zip(self.regions, self.scales))
        overlap, truth, predicted = np.sum(counts, axis=0)
        return np.where(truth > 0, overlap / np.maximum(truth + predicted - overlap, 1), np.nan)


def hold_out_labels(examples: Sequence[Example], label_count: int) -> Holdout | None:
    """Return the first split that scores the most labels and leaves enough of each to learn; None if there is none."""
    totals = np.maximum(np.sum([example.count_labels(label_count) for example in examples], axis=0), 1)
    best, best_count = None, 1
    for boxes in _iter_splits(examples):
        parts = (examples[index].crop(box) for index, box in boxes.items())
        fractions = np.sum([part.count_labels(label_count) for part in parts], axis=0) / totals
        min_fraction = _MIN_FRACTION * min(1, _FOLD_COUNT * len(boxes) / len(examples))
        if fractions.max() <= _MAX_FRACTION and (count := np.count_nonzero(fractions >= min_fraction)) > best_count:
            best, best_count = boxes, int(count)
        if best_count == label_count:
            break
    if best is None:
        return None
    remainders = [_remove_labels(e, best[index]) if index in best else e for index, e in enumerate(examples)]
    regions = [_crop_region(examples[index].crop(box), _MAX_PIXELS // len(best)) for index, box in best.items()]
    scales = [estimate_stack_scale(examples[index].crop_slices, examples[index].channels.shape[1]) for index in best]
    return Holdout([example for example in remainders if example], regions, scales)


def _iter_splits(examples: Sequence[Example]) -> Iterator[dict[int, Box]]:
    """Yield the box to hold out by example index: first whole images, which also test their normalisation."""
    everything, stride = (slice(None), slice(None), slice(None)), max(_FOLD_COUNT, len(examples) // _MAX_IMAGES)
    for first in reversed(range(_FOLD_COUNT)) if len(examples) >= _FOLD_COUNT else ():
        yield dict.fromkeys(range(first, len(examples), stride), everything)
    for fold in _FOLD_COUNT - 1, 0, *range(1, _FOLD_COUNT - 1):
        indices = range(0, len(examples), -(-len(examples) // _MAX_IMAGES))
        yield {index: box for index in indices if (box := _find_fold(examples[index], fold))}


def _count_labelled_pixels(example: Example) -> list[np.ndarray]:
    """Return the number of labelled pixels at each index of the z, y and x axes."""
    shape = example.channels.shape[1:]
    if example.mask is None:
        return [np.ones(size) for size in shape]
    return [np.count_nonzero(example.mask, axis=tuple({0, 1, 2} - {axis})) for axis in range(3)]


def _find_fold(example: Example, fold: int) -> Box | None:
    """Return a range of slices, rows or columns that has one fold of the labelled pixels."""
    profiles = _count_labelled_pixels(example)
    depth, height, width = map(np.count_nonzero, profiles)
    axis = 0 if depth >= _MIN_LABELLED_SLICES else 1 if height >= width else 2
    cumulative = np.cumsum(profiles[axis])
    start, stop = np.searchsorted(
        cumulative, cumulative[-1] * np.array([fold, fold + 1]) / _FOLD_COUNT, "right"
    ).tolist()
    z, y, x = (slice(start, stop) if other == axis else slice(None) for other in range(3))
    return (z, y, x) if start < stop else None


def _remove_labels(example: Example, box: Box) -> Example | None:
    """Return `example` with `box` unlabelled, or None if that leaves no label."""
    mask = np.ones(example.channels.shape[1:], bool) if example.mask is None else example.mask.copy()
    mask[box] = False
    return replace(example, mask=mask) if mask.any() else None


def _crop_region(example: Example, max_pixels: int) -> Example:
    """Crop to at most `max_pixels`, where there are the most labelled pixels; of equal ranges, the central one."""
    for axis in range(3):
        depth, height, width = example.channels.shape[1:]
        area = max_pixels // depth
        length = (_MAX_DEPTH, max(isqrt(area), area // width), area // height)[axis]
        profile = _count_labelled_pixels(example)[axis]
        if length < len(profile):
            sums = np.convolve(profile, np.ones(length), "valid")
            starts = np.flatnonzero(sums == sums.max())
            start = int(starts[len(starts) // 2])
            z, y, x = (slice(start, start + length) if other == axis else slice(None) for other in range(3))
            example = example.crop((z, y, x))
    return example
