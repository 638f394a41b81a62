"""Fill that the training labels give a class, such as the air around a rock core. It is predicted, not removed."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusion_engine.boosting.example import to_stored_example
from fusion_engine.core.bounding_box import expand_bounds, find_label_bounds
from fusion_engine.core.images import Scan
from fusion_engine.imaging.padding import find_slice_fill

_MIN_VALUE_FRACTION = 0.1  # of a slice's fill has a fill value; its blended edge has many rarer values
_MIN_CLASS_FRACTION = 0.95  # of a fill that is labelled as a class; labels that continue under a gap are mixed
_MIN_BORDER_PIXELS = 4  # beyond the training margin: less is variation of the field of view


class LearnedFill(NamedTuple):
    """The fill values that are a class, and how far they extend around the content of a slice."""

    values: tuple[float, ...] | None = ()  # None stands for every value
    margins: tuple[int, ...] = (0, 0, 0, 0)  # the widest in training, in pixels: top, bottom, left and right

    def find_fill(self, planes: np.ndarray, declared_value: float | None) -> np.ndarray | None:
        """Return the mask of the fill in (channel, y, x) `planes` that is not learned; None or all False if none.

        A learned value beyond the `margins` is a border that was added, and would shift the intensity statistics.
        """
        if self.values is None:
            return None
        fills = find_slice_fill(planes, declared_value, self.values)
        if not self.values:
            return fills
        fills, is_learned = np.zeros(planes.shape, bool) if fills is None else fills, np.isin(planes, self.values)
        for plane, fill, learned in zip(planes, fills, is_learned):
            if (fill & learned).any():
                fill &= ~learned
                fill &= plane == _find_dominant_value(plane[fill])  # drops the blended edge of the learned fill
        if (content := ~is_learned.all(axis=0)).any():
            excess = _measure_margins(content) - self.margins
            top, bottom, left, right = np.where(excess >= _MIN_BORDER_PIXELS, excess, 0)
            fills[:, :top] = fills[:, ::-1][:, :bottom] = fills[..., :left] = fills[..., ::-1][..., :right] = True
        return fills


def find_learned_fill(scans: Sequence[Scan]) -> LearnedFill:
    """Find the fill that the labels of the training `scans` give a nonzero class."""
    if not (values := _find_learned_values(scans)):
        return LearnedFill()
    margins = np.zeros(4, int)
    for scan in scans:
        assert scan.labels
        for z, planes in enumerate(to_stored_example(scan).channels.swapaxes(0, 1)):
            is_learned, fills = np.isin(planes, values).all(axis=0), find_slice_fill(planes)
            # A border is labelled 0, or is a fill of another value.
            inside = (scan.labels.indices[z] > 0) | (False if scan.mask is None else ~scan.mask[z])
            inside &= True if fills is None else is_learned | ~fills.all(axis=0)
            if (content := ~is_learned[expand_bounds(find_label_bounds(inside), 0, inside.shape)]).any():
                margins = np.maximum(margins, _measure_margins(content))
    return LearnedFill(values, tuple(margins.tolist()))


def _measure_margins(mask: np.ndarray) -> np.ndarray:
    """Return the top, bottom, left and right distances from the bounding box of a (y, x) `mask` to its edges."""
    (top, last_row), (left, last_column) = find_label_bounds(mask)
    return np.array([top, mask.shape[0] - 1 - last_row, left, mask.shape[1] - 1 - last_column])


def _find_dominant_value(values: np.ndarray) -> float:
    """Return the value of most of `values`, or NaN if none has that many."""
    distinct, counts = np.unique(values, return_counts=True)
    return float(distinct[counts.argmax()]) if counts.max(initial=0) > len(values) / 2 else np.nan


def _find_learned_values(scans: Sequence[Scan]) -> tuple[float, ...]:
    """Return the fill values that the training labels give one nonzero class.

    Label 0 on a fill counts against that only if it is a class, which occurs outside the fill too.
    """
    label_counts: defaultdict[float, Counter[int]] = defaultdict(Counter)
    has_class_zero = False
    for scan in scans:
        assert scan.labels
        channels = to_stored_example(scan).channels
        for z, indices in enumerate(scan.labels.indices):
            known = np.ones(indices.shape, bool) if scan.mask is None else scan.mask[z]
            fills = find_slice_fill(channels[:, z], scan.image.header.padding_value)
            for plane, fill in () if fills is None else zip(channels[:, z], fills & known):
                for value in _list_frequent_values(plane[fill]):
                    counts = np.bincount(indices[fill & (plane == value)])
                    label_counts[value].update(dict(zip(scan.labels.values.tolist(), counts.tolist())))
            content = known if fills is None else known & ~fills.any(axis=0)
            has_class_zero = has_class_zero or bool(np.any(content & (indices == 0)))
    return tuple(value for value, counts in sorted(label_counts.items()) if _is_one_class(counts, has_class_zero))


def _list_frequent_values(values: np.ndarray) -> list[float]:
    distinct, counts = np.unique(values, return_counts=True)
    return list(distinct[counts >= _MIN_VALUE_FRACTION * len(values)].tolist())


def _is_one_class(label_counts: Counter[int], has_class_zero: bool) -> bool:
    foreground_counts = [count for label, count in label_counts.items() if label]
    total = label_counts.total() if has_class_zero else sum(foreground_counts)
    return max(foreground_counts, default=0) > _MIN_CLASS_FRACTION * total
