"""Leave-one-out over a `Segmenter`: segment atlases from those of the other subjects, and score the results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from fusion_engine.core.images import Scan
from fusion_engine.imaging.overlap import compute_label_dice
from fusion_engine.multiatlas.annotation import build_annotated_table
from fusion_engine.multiatlas.pipeline import InitialAlignment, RegisteredFrame, Segmenter, is_same_acquisition
from fusion_engine.multiatlas.result import Segmentation
from fusion_engine.registration.settings import RegistrationSettings
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import track_progress


@dataclass(frozen=True, eq=False)
class HeldOutAtlas:
    """An atlas with its initial alignment to the atlases of the other folds."""

    index: int
    atlas: Scan
    alignment: InitialAlignment

    def register_atlases(self, segmenter: Segmenter, settings: RegistrationSettings) -> RegisteredFrame:
        """Warp the atlases of the other folds onto this one, as onto a target."""
        return segmenter.register_atlases(_remove_annotations(self.atlas), self.alignment, settings)

    def compute_dice(self, segmentation: Segmentation) -> np.ndarray:
        """Return the Dice per foreground label inside the atlas's mask; NaN for a label that it does not annotate."""
        assert self.atlas.labels
        values, predicted = self.atlas.labels.values, segmentation.get_labels().indices
        dice = compute_label_dice(predicted, self.atlas.labels.indices, len(values), self.atlas.mask)
        annotated = build_annotated_table([self.atlas.annotated_values], values)
        return (dice if annotated is None else np.where(annotated[0], dice, np.nan))[1:]


def hold_out_atlases(
    segmenter: Segmenter,
    atlases: Sequence[Scan],
    folds: Sequence[int],
    max_count: int | None = None,
    *,
    indices: Sequence[int] | None = None,
) -> list[HeldOutAtlas]:
    """Align the `atlases` at `indices`, or `max_count` evenly spaced ones, or all, to those of the other folds.

    `folds` has one entry per atlas of `segmenter`, and at least two values. `atlases` are the first of those, on any
    grid, and may omit the mirror images. Frames of one acquisition share their alignment. Landmarks are ignored,
    because most targets have none. The result is in order of index.
    """
    spaced = np.linspace(0, len(atlases) - 1, max_count or len(atlases)).round().astype(int).tolist()
    selected = set(spaced if indices is None else indices)

    def align_fold(fold: int) -> list[HeldOutAtlas]:
        members = [index for index, atlas_fold in enumerate(folds) if atlas_fold == fold]
        scans = {i: replace(_remove_annotations(atlases[i]), landmarks=None) for i in members if i < len(atlases)}
        alignments: dict[int, InitialAlignment] = {}
        for first in scans:
            if first in selected and first not in alignments:
                group = [i for i in scans if i == first or is_same_acquisition(scans[first], scans[i])]
                alignments |= dict.fromkeys(group, segmenter.align_target([scans[i] for i in group], members))
        advance()
        return [HeldOutAtlas(index, atlases[index], alignments[index]) for index in members if index in selected]

    held_out_folds = sorted({folds[index] for index in selected})
    with track_progress("Aligning the atlases", len(held_out_folds)) as advance:
        return sorted(chain(*map_parallel(align_fold, held_out_folds)), key=lambda held_out: held_out.index)


def _remove_annotations(atlas: Scan) -> Scan:
    """Return `atlas` as a target. Its mask is removed too, since that marks unknown labels, not ignored voxels."""
    return replace(atlas, labels=None, mask=None, annotated_values=None)
