"""Judge whether a model suits an image, from the slabs of its prediction and the learned features of one window."""

from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.buffer import Shape
from fusion_engine.boosting.maps.intensity import compute_noise_ratio, select_slices
from fusion_engine.boosting.model.model import Model
from fusion_engine.boosting.prediction.passes import ReadSlices
from fusion_engine.boosting.prediction.slab import Slab
from fusion_engine.pixel_classification.learners import Learner, compute_features, fix_intensity_scale
from fusion_engine.pixel_classification.status.calibration import CAUSES, StatusCalibration
from fusion_engine.pixel_classification.status.evidence import (
    MIN_WINDOW_SIDE,
    UNPREDICTED,
    WINDOW_SIDE,
    LabelSums,
    sample_labels,
)
from fusion_engine.pixel_classification.unet.inputs import estimate_stack_scale
from fusion_engine.runtime.pool import use_thread_budget

_NOISE_TOLERANCE = 4  # factor outside the training range of noise ratios; a smaller one flags more images
_MAX_POSITIONS, _MIN_INTERVAL = 12, 48  # of the candidate windows along an axis; bound the time
_STRIDE = 4  # of the pixels that give a candidate's label fractions


class StatusCheck:
    """The check of one frame of `shape` (z, y, x), in canonical orientation, whose slices `read` returns."""

    def __init__(self, learner: Learner, calibration: StatusCalibration | None, read: ReadSlices, shape: Shape) -> None:
        self._learner, self._calibration, self._read, self._shape = learner, calibration, read, shape
        self._step = int(learner.settings.step or 1)
        self._sums: dict[int, LabelSums] = {}
        self._windows: list[tuple[float, int, int, int]] = []  # each slice's best: distance, z, top and left

    def observe_slabs(self, slabs: Iterable[Slab], reverse: bool) -> Iterator[Slab]:
        """Measure a few slices of `slabs`, and yield each without its confidence. `reverse` has the last slab first."""
        depth, count = self._shape[0], 0
        for slab in slabs:
            size = len(slab.label_indices)
            start, count = depth - count - size if reverse else count, count + size
            for z in select_slices(depth):
                if start <= z < start + size:
                    self._measure_slice(slab, z - start, z)
            yield slab._replace(confidence=None)
            del slab  # free it before the next one is computed

    def describe_problem(self) -> str:
        """Once all slabs are observed, say why the result is suspect, or return "" if it is not."""
        learner, calibration, depth = self._learner, self._calibration, self._shape[0]
        if depth == 1 and learner.receptive_radius[0]:
            return "a single slice, but the model was trained to read neighbouring slices"
        if calibration is None or min(self._shape[1:]) < MIN_WINDOW_SIDE * self._step:
            return _compare_noise(learner, self._read(depth // 2, depth // 2 + 1)) if isinstance(learner, Model) else ""
        sums = LabelSums.from_parts([self._sums[z] for z in sorted(self._sums)])
        if not sums.pixel_counts.any():  # the mask is empty
            return ""
        _, z, *corner = min(self._windows)
        rows, columns = (slice(start * self._step, (start + WINDOW_SIDE) * self._step) for start in corner)
        planes = self._read(z, z + 1).channels[:, 0, rows, columns]
        if learner.settings.normalise:
            learner = fix_intensity_scale(learner, estimate_stack_scale(self._read, depth))
        with use_thread_budget():  # limits BLAS to one thread, for reproducibility
            shift = calibration.compute_shift(compute_features(learner, planes))
            if calibration.compute_score(shift, sums) <= calibration.threshold:
                return ""
            return CAUSES["blank"] if (planes == planes[:, :1, :1]).all() else calibration.describe_cause(shift)

    def _measure_slice(self, slab: Slab, index: int, z: int) -> None:
        if self._calibration is None or slab.confidence is None:
            return
        labels = sample_labels(slab, index, self._step)
        self._sums[z] = LabelSums.from_slice(labels, slab.confidence[index], len(self._learner.values))
        distance, top, left = _find_typical_window(labels, self._calibration.reference.fractions)
        self._windows.append((distance, z, top, left))


def _find_typical_window(labels: np.ndarray, fractions: np.ndarray) -> tuple[float, int, int]:
    """Return the distance, top and left of the window whose label fractions are nearest to `fractions`.

    The features of that window differ from those of the training images by appearance rather than by content.
    """

    def measure_window(top: int, left: int) -> tuple[float, int, int]:
        window = labels[top : top + WINDOW_SIDE : _STRIDE, left : left + WINDOW_SIDE : _STRIDE]
        counts = np.bincount(window.ravel() - UNPREDICTED, minlength=len(fractions) + 1)
        return float(np.abs(counts / window.size - [0, *fractions]).sum()), top, left

    ranges = (max(0, size - WINDOW_SIDE) for size in labels.shape)
    starts = (np.linspace(0, last, min(_MAX_POSITIONS, 1 + last // _MIN_INTERVAL), dtype=int) for last in ranges)
    return min(measure_window(int(top), int(left)) for top, left in product(*starts))


def _compare_noise(model: Model, middle_slice: Example) -> str:
    """Compare an image's noise ratio with the training range, which is all that a model without a calibration has."""
    planes, valid = middle_slice.get_slice(0)
    ratio, (min_ratio, max_ratio) = compute_noise_ratio(planes[0], valid), model.noise_ratio_range
    if ratio > _NOISE_TOLERANCE * max_ratio:
        return "much noisier, emptier or less magnified than the training images"
    if ratio < min_ratio / _NOISE_TOLERANCE:
        return "much smoother or more magnified than the training images"
    return ""
