"""Estimate each label's error from atlases that were registered independently. See docs/methods/status.md.

Refinement pulls the atlases towards their consensus, right or wrong, so their agreement after it is no evidence.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np

from fusion_engine.core.geometry import Box
from fusion_engine.core.images import Scan
from fusion_engine.imaging.overlap import compute_label_dice
from fusion_engine.multiatlas.pipeline import InitialAlignment, RegisteredFrame, Segmenter
from fusion_engine.multiatlas.quality import average_finite
from fusion_engine.registration.settings import RegistrationSettings

_ATLAS_COUNT = 4  # the most similar ones: eight predict no better
_MAX_PARTIAL_ATLAS_COUNT = 12  # each partly labelled atlas covers only some labels
_MAX_VOXELS = 1_000_000  # a larger box is subsampled
# The weights of the three terms of the error: least squares over held-out hearts, hippocampi, prostates, brains and
# head-and-neck CT, with equal weight per set. They change little when any one set is left out.
_BEST_ATLAS_WEIGHT, _SAMPLING_WEIGHT, _MISALIGNMENT_WEIGHT = 0.99, 0.78, 0.4
_GOOD_ALIGNMENT_SCORE = 1.2  # a higher score does not lower the error further


def get_independent_settings(settings: RegistrationSettings) -> RegistrationSettings:
    """Return the settings that register a few atlases without refinement. `ffd` and `sitk` would be too slow."""
    method = "affine" if settings.method == "affine" else "dense"
    return replace(settings, method=method, atlas_count=_ATLAS_COUNT, refine=False)


@dataclass(frozen=True, eq=False)
class IndependentWarps:
    """The labels of a few atlases, each registered to one frame without regard to the others."""

    labels: np.ndarray  # label indices (atlas, z, y, x), at every `stride`-th voxel of the segmentation's box
    known: np.ndarray | None  # as `FusionProblem.known`, at the same voxels
    annotated: np.ndarray  # bool (atlas, label)
    stride: int
    fused_count: int  # of the atlases that the segmentation fuses
    alignment_score: float

    @classmethod
    def from_frame(
        cls,
        segmenter: Segmenter,
        registered: RegisteredFrame,
        alignment: InitialAlignment,
        settings: RegistrationSettings,
    ) -> Self:
        """Take the atlases of `registered` if `settings` registered them independently, or else register some again."""
        selected = registered.warped.selected
        is_refined = settings.should_refine(registered.warped.slicewise)
        if len(selected) > 1 and not is_refined and settings.method == get_independent_settings(settings).method:
            return cls._from_registered(registered, registered.warped.box, len(selected), alignment.score)
        candidates = selected[_select_ranks(registered)].tolist()
        return cls.from_target(
            segmenter, registered.target, alignment, settings, candidates, registered.warped.box, len(selected)
        )

    @classmethod
    def from_target(
        cls,
        segmenter: Segmenter,
        target: Scan,
        alignment: InitialAlignment,
        settings: RegistrationSettings,
        candidates: list[int],
        box: Box,
        fused_count: int,
    ) -> Self:
        """Register the best of `candidates`, or of all aligned atlases if there is only one, to `box` of `target`."""
        candidates = candidates if len(candidates) > 1 else list(alignment.transforms)
        registered = segmenter.register_atlases(target, alignment, get_independent_settings(settings), candidates)
        return cls._from_registered(registered, box, fused_count, alignment.score)

    @classmethod
    def _from_registered(cls, registered: RegisteredFrame, box: Box, fused_count: int, alignment_score: float) -> Self:
        problem, ranks = registered.problem, _select_ranks(registered)
        shape = [axis.stop - axis.start for axis in box]
        stride = int(np.ceil((np.prod(shape) / _MAX_VOXELS) ** (1 / np.count_nonzero(np.greater(shape, 1)))))

        def sample_box(maps: np.ndarray) -> np.ndarray:
            return _move_to_box(maps[ranks], registered.warped.box, box)[:, ::stride, ::stride, ::stride].copy()

        labels = sample_box(problem.labels if problem.mask is None else problem.labels * problem.mask)
        known = None if problem.known is None else sample_box(problem.known)
        annotated = (
            np.ones((len(ranks), problem.n_labels), bool) if problem.annotated is None else problem.annotated[ranks]
        )
        return cls(labels, known, annotated, stride, fused_count, alignment_score)

    def estimate_errors(self, label_indices: np.ndarray) -> np.ndarray:
        """Estimate 1 minus the Dice of each foreground label of a segmentation; NaN where there is no evidence."""
        predicted, indices = label_indices[:: self.stride, :: self.stride, :: self.stride], range(len(self.labels))
        best_dice = np.fmax.reduce([self._compute_dice(predicted, self.labels[i], [i]) for i in indices])
        pair_dice = [self._compute_dice(self.labels[i], self.labels[j], [i, j]) for i, j in combinations(indices, 2)]
        mean_pair_dice = average_finite(np.reshape(pair_dice, (-1, len(best_dice))))
        disagreement = 1 - np.where(np.isnan(mean_pair_dice), best_dice, mean_pair_dice)
        misalignment = np.clip(_GOOD_ALIGNMENT_SCORE - self.alignment_score, 0, 1)
        weight = _SAMPLING_WEIGHT / self.fused_count + _MISALIGNMENT_WEIGHT * misalignment
        return _BEST_ATLAS_WEIGHT * (1 - best_dice) + weight * disagreement

    def _compute_dice(self, first: np.ndarray, second: np.ndarray, atlas_indices: list[int]) -> np.ndarray:
        """Return the Dice per foreground label, over the voxels and labels that all of `atlas_indices` annotate."""
        known = None if self.known is None else self.known[atlas_indices].all(axis=0)
        dice = compute_label_dice(first, second, self.annotated.shape[1], known)
        return np.where(self.annotated[atlas_indices].all(axis=0), dice, np.nan)[1:]


def _select_ranks(registered: RegisteredFrame) -> np.ndarray:
    """Return the ranks of the warped atlases that resemble the target most, since those decide the fusion.

    Partly labelled atlases keep their order, in which every prefix covers the labels.
    """
    if registered.problem.is_partial:
        return np.arange(len(registered.warped.selected))[:_MAX_PARTIAL_ATLAS_COUNT]
    return np.argsort(-registered.warped.similarity, kind="stable")[:_ATLAS_COUNT]


def _move_to_box(maps: np.ndarray, source: Box, destination: Box) -> np.ndarray:
    """Crop and zero-pad (item, z, y, x) `maps` from the box `source` to the box `destination` of the same grid."""
    if source == destination:
        return maps
    widths = [(max(old.start - new.start, 0), max(new.stop - old.stop, 0)) for old, new in zip(source, destination)]
    starts = [max(new.start - old.start, 0) for old, new in zip(source, destination)]
    crop = [slice(start, start + new.stop - new.start) for start, new in zip(starts, destination)]
    return np.pad(maps, [(0, 0), *widths])[:, *crop]
