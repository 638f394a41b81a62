"""Match predicted objects to true ones. docs/guides/objects.md defines the metrics."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fusion_engine.imaging.overlap import Confusion, compute_jaccard


class ObjectCounts(NamedTuple):
    """The numbers of true objects, of predicted objects, and of pairs with an IoU of at least 0.5."""

    truth: int
    predicted: int
    matched: int

    @property
    def f1(self) -> float:
        return 2 * self.matched / (self.truth + self.predicted) if self.truth + self.predicted else math.nan

    def to_metrics(self) -> dict[str, float]:
        union = self.truth + self.predicted - self.matched
        return {
            "f1_50": self.f1,
            "ap_50": self.matched / union if union else math.nan,
            "count_error": self.predicted - self.truth,
            "truth_objects": self.truth,
            "predicted_objects": self.predicted,
            "matched_objects": self.matched,
        }


def match_objects(overlaps: Confusion) -> ObjectCounts:
    """Count the matches, given the voxel counts of (true id, predicted id) pairs, which may repeat. 0 is no object."""
    pairs, indices = np.unique(overlaps.first.astype(np.int64) << 32 | overlaps.second, return_inverse=True)
    counts, ids = np.bincount(indices, overlaps.counts), (pairs >> 32, pairs & 0xFFFFFFFF)
    ranks = [np.unique(side, return_inverse=True)[1] for side in ids]
    sizes = [np.bincount(rank, counts)[rank] for rank in ranks]
    is_match = (compute_jaccard(counts, *sizes) >= 0.5) & (ids[0] > 0) & (ids[1] > 0)
    # At an IoU of exactly 0.5, two halves match one object; they count once.
    duplicates = sum(np.count_nonzero(is_match) - len(np.unique(side[is_match])) for side in ids)
    truth, predicted = (int(np.count_nonzero(np.unique(side))) for side in ids)
    return ObjectCounts(truth, predicted, int(np.count_nonzero(is_match) - duplicates))


def pool_object_counts(counts: Iterable[ObjectCounts]) -> ObjectCounts:
    return ObjectCounts(*map(sum, zip((0, 0, 0), *counts)))
