"""Choose the learner and its settings by validation, and train it.

Candidate networks compete by successive halving on held-out labels, so the winner's steps are part of its training.
It then competes with KernelBoost, and the better learner finishes on all labels.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.settings import STEPS, BoostSettings
from fusion_engine.boosting.training.examples import has_few_strokes, has_scribbles
from fusion_engine.boosting.training.trainer import train_model
from fusion_engine.pixel_classification.learners import Learner
from fusion_engine.pixel_classification.settings import TrainingSettings
from fusion_engine.pixel_classification.unet.model import NetworkSettings
from fusion_engine.pixel_classification.unet.sampling import PatchSource
from fusion_engine.pixel_classification.unet.training import NetworkTrainer
from fusion_engine.pixel_classification.validation import Holdout, hold_out_labels
from fusion_engine.runtime.pool import map_parallel, use_thread_budget
from fusion_engine.runtime.progress import track_progress

log = logging.getLogger(__name__)

_STEP_COUNTS = {"fast": 300, "default": 1800, "accurate": 7200}
_VIEW_COUNTS = {"fast": (1, 1), "default": (1, 4), "accurate": (4, 4)}  # at step 1, where they cost most, and above
_FULL_EFFORT_PIXELS, _MIN_EFFORT = 3_000_000, 0.2  # smaller training sets need fewer steps, by the square root
_MAX_SCRIBBLE_EFFORT = 0.5  # strokes label so few pixels that further steps would repeat them
_MIN_VALIDATED_STEPS = 320  # with fewer, the candidates' scores are mostly noise
# The fractions of the steps after which: two grids remain, one remains, the augmentation is chosen, the learner is.
_FIRST_ROUND, _SECOND_ROUND, _AUGMENTATION_ROUND, _LEARNER_ROUND = 0.06, 0.16, 0.22, 0.5
_REMAINING_GAIN = 0.1  # the fraction of its error that a partly trained network is expected to lose
_MIN_WORKING_SIDE = 96  # a training patch
_MIN_VOLUME_DEPTH = 24  # slices, for a 3D network
_NETWORK_NEIGHBOURS = 2  # more of KernelBoost's slice distances only add inputs to overfit
# Held-out labels resemble the training labels more than new images do. So a less robust candidate must gain both
# this much Jaccard index and this fraction of the remaining error.
_CLEAR_GAIN, _CLEAR_FRACTION = 0.015, 0.15


class Selection(NamedTuple):
    """A trained learner, with the Jaccard index of each label value on the held-out labels, if there were any."""

    learner: Learner
    scores: dict[int, float]


def train_learner(
    examples: Sequence[Example], values: np.ndarray, settings: TrainingSettings, boost: BoostSettings
) -> Selection:
    """Train the learner that `settings` require, or the best one. `boost` has KernelBoost's choices for `examples`."""
    if not settings.requires_network and (
        settings.requires_kernelboost or settings.preset == "fast" or has_few_strokes(examples)
    ):
        return Selection(train_model(examples, values, boost), {})
    with use_thread_budget():  # limits BLAS to one thread, for reproducibility
        step_count = settings.training_steps or _count_steps(examples, settings.preset)
        grids = _list_grids(examples, settings, boost)
        holdout = hold_out_labels(examples, len(values)) if step_count >= _MIN_VALIDATED_STEPS else None
        scores: dict[int, float] = {}
        if holdout is None:
            if not settings.requires_network:
                log.info("no labels can be held out for validation, since too few of some label would remain")
                return Selection(train_model(examples, values, boost), scores)
            trainer = NetworkTrainer(PatchSource(examples, len(values)), values, grids[0], step_count, settings.seed)
        else:
            trainer, scores = _select_network(holdout, values, grids, step_count, settings)
            if is_sparse := has_scribbles(examples):
                log.info("validation covers only held-out strokes, so its scores are high if they avoid boundaries")
            if not settings.requires_network:
                boost = replace(boost, normalise=trainer.settings.normalise, augment=trainer.settings.jitter)
                boost_scores = _score_learner(holdout, train_model(holdout.training, values, boost))
                if _is_boosting_better(_average(boost_scores), _average(scores), is_sparse, settings.instances):
                    return Selection(train_model(examples, values, boost), boost_scores)
            trainer = trainer.fork(PatchSource(examples, len(values)), trainer.settings)
        log.info("training unet for %d labels and %d steps, with %s", len(values), step_count, trainer.settings)
        with track_progress("Training the network", step_count - trainer.step) as advance:
            return Selection(trainer.train_until(step_count, advance).get_model(), scores)


def _count_steps(examples: Sequence[Example], preset: str) -> int:
    slice_counts = (e.channels.shape[1] if e.mask is None else e.mask.any(axis=(1, 2)).sum() for e in examples)
    pixel_count = sum(count * example.channels[0, 0].size for count, example in zip(slice_counts, examples))
    max_effort = _MAX_SCRIBBLE_EFFORT if has_scribbles(examples) else 1
    return round(_STEP_COUNTS[preset] * np.clip(np.sqrt(pixel_count / _FULL_EFFORT_PIXELS), _MIN_EFFORT, max_effort))


def _list_grids(examples: Sequence[Example], settings: TrainingSettings, boost: BoostSettings) -> list[NetworkSettings]:
    """List the candidate working scales and dimensionalities, with the most probable one first."""
    step, side = int(boost.step or 1), np.median([min(example.channels.shape[2:]) for example in examples])
    others = [other for other in (step // 2, 2 * step) if other in STEPS and side >= other * _MIN_WORKING_SIDE]
    steps = [step] if settings.step else [step, *others]
    neighbours = tuple(boost.neighbours or ())[: _NETWORK_NEIGHBOURS if settings.neighbours is None else None]
    augment = bool(boost.augment)
    planar = NetworkSettings(step, neighbours, True, bool(boost.normalise), augment, augment)
    volumetric = replace(planar, neighbours=(), slicewise=False)
    if settings.slicewise is not None:
        is_planar = settings.slicewise or all(example.channels.shape[1] == 1 for example in examples)
        grids = [replace(planar if is_planar else volumetric, step=step) for step in steps]
    else:
        is_deep = min(example.channels.shape[1] for example in examples) >= _MIN_VOLUME_DEPTH
        has_volumes = bool(is_deep and neighbours and settings.neighbours is None)
        grids = [*(replace(planar, step=step) for step in steps), *[volumetric] * has_volumes]
    view_counts = _VIEW_COUNTS[settings.preset] if augment else (1, 1)
    return [replace(grid, view_count=view_counts[grid.step > 1]) for grid in grids]


def _list_less_robust(chosen: NetworkSettings, settings: TrainingSettings, image_count: int) -> list[NetworkSettings]:
    """List the variants of `chosen` that rely on intensity or on orientation, as far as `settings` leave them open."""
    # One image says nothing of how intensities vary between images.
    normalise = chosen.normalise and (settings.normalise is not None or image_count == 1)
    variants = [replace(chosen, normalise=normalise, jitter=bool(settings.augment))]
    if settings.augment is None:
        variants.append(replace(chosen, augment=False, jitter=False, view_count=1))
    return [variant for variant in variants if variant != chosen]


def _select_network(
    holdout: Holdout, values: np.ndarray, grids: list[NetworkSettings], step_count: int, settings: TrainingSettings
) -> tuple[NetworkTrainer, dict[int, float]]:
    """Return the best candidate, partly trained, and its held-out scores."""
    source = PatchSource(holdout.training, len(values))

    def run_round(trainers: list[NetworkTrainer], fraction: float, title: str) -> list[dict[int, float]]:
        stop = round(fraction * step_count)
        with track_progress(title, sum(stop - trainer.step for trainer in trainers)) as advance:
            scores = map_parallel(lambda t: _score_learner(holdout, t.train_until(stop, advance).get_model()), trainers)
        for trainer, score in zip(trainers, scores):
            log.info("validation at step %d: %.4f with %s", stop, _average(score), trainer.settings)
        return scores

    trainers = [NetworkTrainer(source, values, grid, step_count, settings.seed) for grid in grids]
    for fraction, kept_count in (_FIRST_ROUND, 2), (_SECOND_ROUND, 1):
        if len(trainers) > kept_count:
            means = np.array(list(map(_average, run_round(trainers, fraction, "Choosing the scale"))))
            # A grid that is too coarse for the thinnest label leads early, and then stops improving.
            means -= _REMAINING_GAIN * (1 - means) * [trainer.settings.step > grids[0].step for trainer in trainers]
            trainers = [trainers[index] for index in np.argsort(-means, kind="stable")[:kept_count]]
    (trainer,) = trainers
    if variants := _list_less_robust(trainer.settings, settings, len(holdout.training)):
        trainers += [trainer.fork(source, variant) for variant in variants]
        means = np.array(list(map(_average, run_round(trainers, _AUGMENTATION_ROUND, "Choosing the augmentation"))))
        means[0] += _compute_clear_gain(means[0])
        trainer = trainers[means.argmax()]
    return trainer, run_round([trainer], _LEARNER_ROUND, "Validating the network")[0]


def _compute_clear_gain(score: float) -> float:
    """Return the margin by which a candidate must beat `score` to win clearly."""
    return max(_CLEAR_GAIN, _CLEAR_FRACTION * (1 - score))


def _is_boosting_better(boost_score: float, network_score: float, is_sparse: bool, has_objects: bool = False) -> bool:
    """Compare KernelBoost with a partly trained network."""
    log.info("validation: network %.3f, KernelBoost %.3f", network_score, boost_score)
    if is_sparse:  # only KernelBoost corrects the class prior of strokes, whose error held-out strokes cannot show
        return boost_score > network_score - _CLEAR_GAIN
    if has_objects:  # a small gain in the overlap of interiors and boundaries does not separate more objects
        return network_score < boost_score + _compute_clear_gain(boost_score)
    return boost_score > network_score + _REMAINING_GAIN * (1 - network_score)


def _score_learner(holdout: Holdout, learner: Learner) -> dict[int, float]:
    """Return the Jaccard index of each nonzero label value that the held-out labels have."""
    pairs = zip(learner.values.tolist(), holdout.compute_jaccard(learner).tolist())
    return {value: score for value, score in pairs if value and not np.isnan(score)}


def _average(scores: dict[int, float]) -> float:
    return sum(scores.values()) / max(1, len(scores))
