"""Segment both sides of a paired structure with atlases of one side, by segmenting the mirrored target too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fusion_engine.core.bounding_box import expand_bounds, find_label_bounds
from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Scan, get_index_dtype
from fusion_engine.core.orientation import find_canonical_reordering
from fusion_engine.core.probabilities import Probabilities, Votes
from fusion_engine.multiatlas.library import Library, segment_target
from fusion_engine.multiatlas.mirroring import mirror_grid, reflect_scan
from fusion_engine.multiatlas.pipeline import InitialAlignment
from fusion_engine.multiatlas.result import Segmentation, TargetResult
from fusion_engine.multiatlas.sides import map_to_opposite, pair_sides, split_side
from fusion_engine.runtime.errors import InputError

_MAX_OVERLAP = 0.2  # of the smaller result; with more, both are the same structure
_MASK_MARGIN = 2  # voxels around the first structure that the search for the second ignores too
_MIN_SCORE_RATIO = 0.8  # of the second side's alignment score to the first's; below it, the image has only one side


@dataclass(frozen=True, eq=False)
class _Side:
    """The result for the target, or for its mirror image."""

    result: TargetResult
    score: float  # of the initial alignment
    is_mirrored: bool
    mask: np.ndarray  # on the target's grid: the paired labels in the first frame

    @classmethod
    def segment_frames(
        cls, library: Library, frames: Sequence[Scan], alignment: InitialAlignment, is_mirrored: bool
    ) -> Self:
        result = segment_target(library, frames, alignment)
        mask = np.isin(result.frames[0].get_labels().to_values(), list(find_missing_side(library)))
        return cls(result, alignment.score, is_mirrored, mask)

    def overlaps(self, other: Self) -> bool:
        return bool((self.mask & other.mask).sum() >= _MAX_OVERLAP * min(self.mask.sum(), other.mask.sum()))


def find_missing_side(library: Library) -> dict[int, int]:
    """Map the atlases' label values to those of the other side, if they have one side and the legend has both."""
    values, names = library.segmenter.label_values[1:].tolist(), library.legend.names
    opposite = map_to_opposite(pair_sides(names))
    if len({split_side(names.get(value, ""))[0] for value in values} - {None}) != 1:
        return {}
    return {value: opposite[value] for value in values if value in opposite}


def list_result_values(library: Library) -> np.ndarray:
    """Return the sorted label values that `segment_both_sides` can give."""
    return np.union1d(library.segmenter.label_values, np.array(list(find_missing_side(library).values()), np.int64))


def segment_both_sides(library: Library, frames: Sequence[Scan], alignment: InitialAlignment) -> TargetResult:
    """Segment as `segment_target` does, and add the other side if `find_missing_side` gives one.

    The sides are named by their positions in the patient. If only one is found, the result is `suspect`.
    """
    if not (opposite := find_missing_side(library)):
        return segment_target(library, frames, alignment)
    sides, grid = _find_sides(library, frames, alignment), frames[0].grid
    atlas_side = split_side(library.legend.names[next(iter(opposite))])[0]
    if len(sides) == 2:
        positions = [grid.to_world(np.argwhere(side.mask).mean(axis=0))[0] for side in sides]  # LPS: x grows leftwards
        is_opposite = [(position == max(positions)) != (atlas_side == "left") for position in positions]
    else:
        is_opposite = [sides[0].is_mirrored]
    mappings = [opposite if flag else {} for flag in is_opposite]
    side_names = ["left" if (atlas_side == "left") != flag else "right" for flag in is_opposite]
    messages = [f"{name} side: {side.result.message}" for name, side in zip(side_names, sides) if side.result.message]
    if len(sides) == 1:
        messages.append(f"only one side was found; it resembles the {side_names[0]} one more, but check which it is")
    structures = {
        (value := mapping.get(structure.label, structure.label)): structure._replace(
            label=value, name=library.legend.names.get(value, "")
        )
        for side, mapping in reversed(list(zip(sides, mappings)))
        for structure in side.result.structures
    }
    columns, values = dict(sides[0].result.columns), list_result_values(library)
    if "predicted_dice" in columns:
        columns["predicted_dice"] = round(float(np.mean([side.result.columns["predicted_dice"] for side in sides])), 3)
    return replace(
        sides[0].result,
        frames=[_merge_sides(sides, index, mappings, values, grid) for index in range(len(frames))],
        status="suspect" if messages else "ok",
        message="; ".join(messages),
        columns=columns,
        structures=[structures[value] for value in sorted(structures)],
    )


def _find_sides(library: Library, frames: Sequence[Scan], alignment: InitialAlignment) -> list[_Side]:
    """Return two results that do not overlap or, failing that, one; the better aligned first."""
    mirrored = [replace(reflect_scan(frame), landmarks=None) for frame in frames]  # they mark only the atlases' side
    sides = [_Side.segment_frames(library, frames, alignment, False)]
    try:
        sides.append(_Side.segment_frames(library, mirrored, library.align_target(mirrored), True))
        first, second = sides = sorted(sides, key=lambda side: -side.score)
        if first.mask.any() and first.overlaps(second):
            scans, remainder = mirrored if second.is_mirrored else frames, np.ones(first.mask.shape, bool)
            remainder[expand_bounds(find_label_bounds(first.mask.view(np.uint8)), _MASK_MARGIN, remainder.shape)] = (
                False
            )
            masked = [replace(scan, mask=remainder if scan.mask is None else remainder & scan.mask) for scan in scans]
            if remainder.any():
                second = _Side.segment_frames(library, scans, library.align_target(masked), second.is_mirrored)
    except InputError:  # the other side's labels fall outside the image
        return sides[:1]
    return [first] if first.overlaps(second) or second.score < _MIN_SCORE_RATIO * first.score else [first, second]


def _merge_sides(
    sides: Sequence[_Side], frame_index: int, mappings: Sequence[Mapping[int, int]], values: np.ndarray, grid: Grid
) -> Segmentation:
    """Merge one frame's results on `grid`. Each voxel takes the side that gives it the least background."""
    canonical = find_canonical_reordering(grid).grid
    labels, background = np.zeros(canonical.shape, get_index_dtype(values)), np.full(canonical.shape, 2, np.float32)
    owners, all_votes = np.zeros(canonical.shape, np.uint8), []
    for owner, (side, mapping) in enumerate(zip(sides, mappings)):
        result = side.result.frames[frame_index]
        source, probabilities = find_canonical_reordering(result.grid).grid.crop(result.box), result.probabilities
        points = (mirror_grid(source) if side.is_mirrored else source).to_world(
            np.indices(source.shape).reshape(3, -1).T
        )
        voxels = np.ravel_multi_index(tuple(np.rint(canonical.to_index(points)).astype(np.intp).T), canonical.shape)
        table = np.searchsorted(values, [mapping.get(value, value) for value in result.label_values.tolist()])
        own_background = probabilities.to_label_probability(0).ravel()
        is_taken = own_background < background.take(voxels)
        for merged, own in ((labels, table[probabilities.label_indices.ravel()]), (background, own_background)):
            merged.put(voxels[is_taken], own[is_taken])
        owners.put(voxels[is_taken], owner)
        votes = probabilities.votes
        all_votes.append(
            Votes(voxels[votes.voxels].astype(np.uint32), table[votes.labels].astype(np.uint16), votes.probabilities)
        )
    kept = [
        Votes(*(array[owners.take(votes.voxels) == owner] for array in votes)) for owner, votes in enumerate(all_votes)
    ]
    z, y, x = (slice(0, size) for size in canonical.shape)
    first = sides[0].result.frames[frame_index]
    return replace(
        first,
        probabilities=Probabilities(labels, Votes.from_chunks(kept)),
        box=(z, y, x),
        grid=grid,
        label_values=values,
    )
