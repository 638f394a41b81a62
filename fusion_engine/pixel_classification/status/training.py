"""Calibrate the status of a trained learner on windows of its training images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.training.examples import has_few_strokes
from fusion_engine.pixel_classification.learners import Learner, compute_features, fix_intensity_scale, predict_example
from fusion_engine.pixel_classification.status.calibration import StatusCalibration
from fusion_engine.pixel_classification.status.evidence import (
    MIN_WINDOW_SIDE,
    WINDOW_SIDE,
    LabelSums,
    describe_features,
    sample_labels,
)
from fusion_engine.pixel_classification.status.windows import Variant, Window, sample_centers
from fusion_engine.pixel_classification.unet.inputs import estimate_stack_scale
from fusion_engine.runtime.pool import map_parallel, use_thread_budget

_MAX_WINDOWS = 4  # that fit the feature statistics; as many others are held out. Bounds the time
_PERTURBED_WINDOWS = 2  # give the prototypes of the causes
_Z_RADIUS = 2  # slices of context for a learner that reads them; bounds the time
_DEVIATION_FLOOR = 0.1  # of the mean deviation is added to each feature's, so that a nearly constant one is not noise
_SHRINKAGE, _MIN_DEVIATION = 0.2, 0.05  # regularize the covariance, which has fewer samples than dimensions
_HELD_OUT_MARGIN = 3  # in log-odds: the threshold is at least this far above the held-out windows' median score


def calibrate_status(learner: Learner, examples: Sequence[Example]) -> StatusCalibration | None:
    """Return the calibration of `learner`, or None if the `examples` that it was trained on are too small for one."""
    step, rng = int(learner.settings.step or 1), np.random.default_rng(0)
    examples = [example for example in examples if min(example.channels.shape[2:]) >= MIN_WINDOW_SIDE * step]
    if not examples:
        return None
    side, is_absolute = WINDOW_SIDE * step, not learner.settings.normalise
    capacity = max(len(examples), sum(example.channels[0].size for example in examples) // side**2)
    count = min(len(examples) if has_few_strokes(examples) else capacity, _MAX_WINDOWS)  # few strokes train quickly

    @cache
    def get_scale(index: int) -> np.ndarray:
        example = examples[index]
        return learner.scale if is_absolute else estimate_stack_scale(example.crop_slices, example.channels.shape[1])

    def compute_maps(variant: Variant) -> np.ndarray:
        return compute_features(fix_intensity_scale(learner, variant.scale), variant.planes)

    def perturb_harmlessly(index: int) -> list[np.ndarray]:
        variants = fitted[index].list_harmless_variants((-1) ** index, np.random.default_rng([0, index]))
        return map_parallel(compute_maps, variants)

    def perturb_harmfully(index: int) -> dict[str, np.ndarray]:
        variants = fitted[index].get_harmful_variants(is_absolute, np.random.default_rng([1, index]))
        return dict(zip(variants, map_parallel(compute_maps, variants.values())))

    centers = sample_centers(examples, len(learner.values), 2 * count, rng)
    windows = [Window(examples[index], center, side, get_scale(index)) for index, center in centers]
    fitted, held_out = windows[:count], windows[count:]
    with use_thread_budget():  # limits BLAS to one thread, for reproducibility
        originals = map_parallel(lambda window: compute_maps(window.read_variant()), windows)
        harmless = [maps for group in map_parallel(perturb_harmlessly, range(count)) for maps in group]
        harmful = map_parallel(perturb_harmfully, range(min(count, _PERTURBED_WINDOWS)))
        sums = map_parallel(lambda window: _measure_prediction(learner, window), held_out)
        calibration = _fit_statistics(originals[:count], harmless, LabelSums.from_parts(sums))
        # Each shift is relative to the window that was perturbed, whose content differs from the mean's.
        shifts = [
            {
                cause: calibration.compute_shift(maps) - calibration.compute_shift(original)
                for cause, maps in by_cause.items()
            }
            for original, by_cause in zip(originals, harmful)
        ]
        prototypes = {cause: np.mean([by_cause[cause] for by_cause in shifts], axis=0) for cause in shifts[0]}
        calibration = replace(calibration, prototypes=prototypes)
        scores = list(map(calibration.compute_score, map(calibration.compute_shift, originals[count:]), sums))
    return replace(calibration, threshold=max(0.0, float(np.median(scores)) + _HELD_OUT_MARGIN))


def _measure_prediction(learner: Learner, window: Window) -> LabelSums:
    """Predict the window, and measure its middle slice."""
    example = replace(window.crop_example(z_radius=_Z_RADIUS if learner.receptive_radius[0] else 0), mask=None)
    slab, z = (
        predict_example(fix_intensity_scale(learner, window.scale), example, False),
        example.channels.shape[1] // 2,
    )
    assert slab.confidence is not None
    return LabelSums.from_slice(
        sample_labels(slab, z, learner.settings.step or 1), slab.confidence[z], len(learner.values)
    )


def _fit_statistics(originals: list[np.ndarray], harmless: list[np.ndarray], reference: LabelSums) -> StatusCalibration:
    """Fit the mean and covariance of the descriptors. Each quadrant of the (feature, y, x) maps is a sample."""
    values = np.hstack([maps.reshape(len(maps), -1) for maps in originals]).astype(np.float32)
    deviations = values.std(axis=1)
    scale = np.array([values.mean(axis=1), deviations + _DEVIATION_FLOOR * deviations.mean() + 1e-6])
    center = np.mean([describe_features(maps, scale) for maps in originals], axis=0)
    halves = (half for maps in originals + harmless for half in np.array_split(maps, 2, axis=1))
    samples = [describe_features(quadrant, scale) for half in halves for quadrant in np.array_split(half, 2, axis=2)]
    residuals = (np.array(samples) - center).astype(np.float64)
    covariance = residuals.T @ residuals / len(residuals)
    covariance = (1 - _SHRINKAGE) * covariance + np.diag(_SHRINKAGE * np.diag(covariance) + _MIN_DEVIATION**2)
    whitening = np.tril(np.linalg.inv(np.linalg.cholesky(covariance))) / np.sqrt(len(center))
    return StatusCalibration(scale, center, whitening.astype(np.float32), {}, reference)
