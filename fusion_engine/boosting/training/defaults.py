"""Choose the data-dependent settings from the training images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.features import downsample_blocks, downsample_by_two
from fusion_engine.boosting.maps.intensity import select_slices
from fusion_engine.boosting.settings import BASES, BoostSettings
from fusion_engine.boosting.training.examples import has_few_strokes
from fusion_engine.imaging.overlap import count_voxels

_MIN_WORKING_SIDE = 192  # smaller images gain little time from a coarser grid
_MIN_LABEL_WIDTH = 3  # working pixels across the thinnest label, so that the grid resolves it
_MAX_LOST_DETAIL = 0.12  # fraction of the variation that a step of 4 may lose; trades accuracy for speed
_MIN_SLICE_CORRELATION = 0.15  # below this, neighbouring slices add cost but little information
_SLICE_DISTANCES = (1, 3, 6)  # each is used only if the stacks are three times as deep
_FAKE_3D = 3  # the report's D
_STROKE_SIZES: dict[str, Any] = {"trees": 40, "samples": 12_000}  # enough to reproduce the pseudo-labels
_CASCADE_OPTIONS = ("method", "levels", "features", "forest", "z_cut", "normalise_scores")
_MEASURED_EXAMPLES, _MEASURED_SIDE = 8, 1024  # bound the time of the intensity measurements
_MEASURED_PIXELS = 4_000_000  # bounds the time of the label width measurement


def _select_example_slices(examples: Sequence[Example]) -> list[tuple[Example, int]]:
    """Return (cropped example, slice index) for a few slices of a few examples."""
    return [
        (example.crop_center(_MEASURED_SIDE), z)
        for example in examples[:: -(-len(examples) // _MEASURED_EXAMPLES)]
        for z in select_slices(example.channels.shape[1])
    ]


def _estimate_min_width(examples: Sequence[Example], label_count: int) -> float:
    """Estimate the thinnest label's mean width in pixels, from the rate of label changes between valid neighbours."""
    pairs, changes = np.zeros((2, label_count))
    for example in examples:
        assert example.labels is not None
        stride = 1 + example.labels.size * len(examples) // _MEASURED_PIXELS
        for axes in ((0, 1, 2), (0, 2, 1)):
            indices = example.labels.transpose(axes)[:, ::stride]
            before, after = indices[..., :-1], indices[..., 1:]
            if example.mask is not None:
                mask = example.mask.transpose(axes)[:, ::stride]
                before, after = (ends[mask[..., :-1] & mask[..., 1:]] for ends in (before, after))
            pairs += count_voxels(before, label_count)
            changes += np.bincount(before[before != after], minlength=label_count)
    return float(np.min(pairs[changes > 0] / changes[changes > 0], initial=np.inf))


def _estimate_lost_detail(examples: Sequence[Example]) -> float:
    """Estimate the fraction of the intensity variation that a step of 2 retains and a step of 4 loses."""
    fractions = []
    for example, z in _select_example_slices(examples):
        for plane in downsample_by_two(example.channels[:, z]):
            coarse = downsample_by_two(plane)
            variation = np.abs(plane - plane.mean()).mean()
            fractions.append(np.abs(plane[::2, ::2] - coarse).mean() / max(variation, 1e-30))
    return float(np.median(fractions))


def _choose_step(examples: Sequence[Example], label_count: int) -> int:
    side = np.median([min(example.channels.shape[2:]) for example in examples])
    coarsest = min(side / _MIN_WORKING_SIDE, _estimate_min_width(examples, label_count) / _MIN_LABEL_WIDTH)
    if coarsest >= 4 and _estimate_lost_detail(examples) < _MAX_LOST_DETAIL:
        return 4
    return 2 if coarsest >= 2 else 1


def _correlate_slices(examples: Sequence[Example]) -> float:
    """Return the median correlation of adjacent slices' gradients, which ignore a bias field common to all slices."""
    correlations = []
    for example, z in _select_example_slices(examples):
        pair = example.channels[0, max(0, z - 1) :][:2]
        first, second = np.diff(downsample_blocks(pair, 4 if pair.shape[2] >= 128 else 1)).astype(np.float64)
        norm = np.sqrt((first**2).sum() * (second**2).sum())
        correlations.append((first * second).sum() / max(norm, 1e-300))
    return float(np.median(correlations))


def _choose_slice_distances(examples: Sequence[Example]) -> tuple[int, ...]:
    depth = min(example.channels.shape[1] for example in examples)
    if depth < 3 or _correlate_slices(examples) < _MIN_SLICE_CORRELATION:
        return ()
    return tuple(distance for distance in _SLICE_DISTANCES if 3 * distance <= depth)


def needs_pseudo_labels(settings: BoostSettings, examples: Sequence[Example]) -> bool:
    """Test whether `settings` describe one 2D classifier with feature channels, and the labels are few strokes."""
    is_supported = settings.method in BASES and settings.features and not settings.neighbours
    return is_supported and has_few_strokes(examples)


def resolve_stroke_settings(settings: BoostSettings, examples: Sequence[Example], label_count: int) -> BoostSettings:
    """Return `settings` with one small 2D classifier in place of the default cascade."""
    sizes = {
        name: size for name, size in _STROKE_SIZES.items() if getattr(settings, name) == getattr(BoostSettings, name)
    }
    step = settings.step or _choose_step(examples, label_count)
    return replace(settings, method=settings.base, step=step, neighbours=(), fake_3d=0, **sizes)


def resolve_settings(settings: BoostSettings, examples: Sequence[Example], label_count: int) -> BoostSettings:
    """Return `settings` with `step`, `neighbours` and `fake_3d` chosen from the data where they are None.

    For few strokes, one classifier replaces the cascade, unless an option of the cascade is set.
    """
    is_default_cascade = all(getattr(settings, name) == getattr(BoostSettings, name) for name in _CASCADE_OPTIONS)
    if is_default_cascade and not (settings.neighbours or settings.fake_3d) and has_few_strokes(examples):
        return resolve_stroke_settings(settings, examples, label_count)
    if needs_pseudo_labels(settings, examples):
        settings = replace(settings, neighbours=())
    distances = _choose_slice_distances(examples) if settings.neighbours is None else settings.neighbours
    fake_3d = settings.fake_3d
    if fake_3d is None:
        fake_3d = min(_FAKE_3D, max(distances)) if distances and settings.has_forest else 0
    step = settings.step or _choose_step(examples, label_count)
    return replace(settings, step=step, neighbours=distances, fake_3d=fake_3d)
