"""Train a corrector's networks further, on added atlases or on pseudo-labels, and keep them only if they gain."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fusion_engine.core.probabilities import Probabilities
from fusion_engine.multiatlas.corrector.held_out import HeldOutFrame
from fusion_engine.multiatlas.corrector.model import Corrector, FusedFrame
from fusion_engine.multiatlas.corrector.training import (
    Validation,
    accept_stage,
    add_mirrored_examples,
    build_training_example,
    score_results,
)
from fusion_engine.multiatlas.mirroring import MirrorPairs
from fusion_engine.network.patches import NetworkExample
from fusion_engine.network.training import fine_tune_network
from fusion_engine.network.unet import UNet
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import track_progress


def correct_out_of_fold(
    corrector: Corrector, frames: Sequence[HeldOutFrame], folds: Sequence[int]
) -> list[Probabilities]:
    """Correct each of `frames` with the network of its fold, which was not trained on it."""
    return map_parallel(lambda i: corrector.select_network(folds[i]).correct_frame(frames[i].fused), range(len(frames)))


def fine_tune_corrector(
    validation: Validation,
    stage_name: str,
    frames: Sequence[HeldOutFrame],
    folds: Sequence[int],
    step_count: int,
    mirror_pairs: MirrorPairs | None,
    unlabelled: Sequence[FusedFrame] = (),
) -> Validation:
    """Train each network on the `frames` of the other `folds` and on `unlabelled`, and validate it on its own fold.

    Each network labels `unlabelled` for itself: the labels of the other networks would leak its fold into it.
    """
    corrector = validation.corrector
    assert corrector
    examples = [build_training_example(corrector, frame) for frame in frames]
    unlabelled_examples = map_parallel(corrector.build_example, unlabelled)

    def train_fold(fold: int) -> UNet:
        def add_pseudo_labels(frame: FusedFrame, example: NetworkExample) -> NetworkExample:
            labels = corrector.select_network(fold).correct_frame(frame).label_indices
            return replace(example, labels=labels, known=frame.valid)

        labelled = [example for example, example_fold in zip(examples, folds) if example_fold != fold]
        pseudo_labelled = [e for e in map(add_pseudo_labels, unlabelled, unlabelled_examples) if np.any(e.labels)]
        labelled, pseudo_labelled = (
            add_mirrored_examples(part, corrector.pose, frames[0].reference.values, mirror_pairs)
            for part in (labelled, pseudo_labelled)
        )
        if not labelled:
            return corrector.networks[fold]
        repeats = max(len(pseudo_labelled) // len(labelled), 1)  # so that about half of a batch has true labels
        return fine_tune_network(
            corrector.networks[fold],
            labelled * repeats + pseudo_labelled,
            step_count,
            fold,
            advance,
            is_strong=bool(unlabelled),
        )

    with track_progress("Training the networks further", step_count * len(corrector.networks)) as advance:
        tuned = replace(corrector, networks=tuple(map_parallel(train_fold, range(len(corrector.networks)))))
    results = correct_out_of_fold(tuned, frames, folds)
    scores = validation.scores | {stage_name: score_results(frames, results)}
    if accept_stage(stage_name, score_results(frames, validation.results), scores[stage_name]):
        return Validation(tuned, results, scores)
    return validation._replace(scores=scores)
