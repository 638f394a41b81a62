"""Train and cross-validate the re-ranker on held-out atlases."""

from collections.abc import Sequence

import numpy as np

from fusion_engine.core.probabilities import Probabilities
from fusion_engine.imaging.overlap import count_voxels
from fusion_engine.multiatlas.corrector.candidates import Candidates
from fusion_engine.multiatlas.corrector.held_out import HeldOutFrame
from fusion_engine.multiatlas.corrector.reranker import Reranker, train_reranker
from fusion_engine.runtime.pool import map_parallel

_SAMPLE_COUNT = 800_000  # training voxels of all frames together; bounds the memory
RERANKER_FOLD_COUNT = 2  # few parameters need few subjects, and each fold costs a training


def cross_validate_reranker(
    frames: Sequence[HeldOutFrame], folds: np.ndarray, step_count: int
) -> tuple[Reranker, list[Probabilities]] | None:
    """Return the re-ranker of all `frames`, and each frame's result from one that was not trained on its fold.

    Return None if a fold has nothing to learn from.
    """
    sampled = [_sample_voxels(frame, _SAMPLE_COUNT // len(frames), seed) for seed, frame in enumerate(frames)]
    if len({fold for fold, (_, labels) in zip(folds, sampled) if len(labels)}) < RERANKER_FOLD_COUNT:
        return None

    def train_without(excluded_fold: int) -> Reranker:
        parts, labels = zip(*(part for part, fold in zip(sampled, folds) if fold != excluded_fold))
        samples, modality_count = Candidates(*map(np.concatenate, zip(*parts))), len(frames[0].fused.images)
        return train_reranker(samples, np.concatenate(labels), modality_count, step_count)

    *rerankers, final = map_parallel(train_without, range(RERANKER_FOLD_COUNT + 1))
    # The candidates are computed again, since those of all frames would not fit in memory.
    return final, [
        rerankers[fold].correct_probabilities(frame.fused.probabilities, frame.fused.find_candidates())
        for frame, fold in zip(frames, folds)
    ]


def _sample_voxels(frame: HeldOutFrame, count: int, seed: int) -> tuple[Candidates, np.ndarray]:
    """Sample voxels whose true label is a candidate, more densely at small labels, as mean Dice weighs them."""
    candidates = frame.fused.find_candidates()
    labels, true_labels = candidates.labels, frame.reference.indices.take(candidates.voxels)
    is_usable = (labels == true_labels[:, None]).any(axis=1)
    for mask in (frame.known, frame.fused.valid):
        if mask is not None:
            is_usable &= mask.take(candidates.voxels)
    if frame.annotated is not None:  # label 0 of the reference may then be an unannotated candidate
        is_usable &= (frame.annotated[labels] | (labels < 0)).all(axis=1)
    sizes = count_voxels(frame.fused.probabilities.label_indices, frame.fused.label_count)
    rows = np.flatnonzero(is_usable)
    if len(rows) > count:
        weights = (sizes[labels[rows, :2]].min(axis=1) + np.median(sizes) / 10 + 1) ** -0.5
        rows = np.random.default_rng(seed).choice(rows, count, p=weights / weights.sum())
    return candidates.select_rows(rows), true_labels[rows]
