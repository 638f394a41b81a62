"""Find the causes of a wrong segmentation that its predicted Dice may miss. See docs/methods/status.md."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from fusion_engine.core.bounding_box import find_label_bounds
from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Scan
from fusion_engine.core.orientation import find_canonical_reordering
from fusion_engine.imaging.masks import dilate_mask
from fusion_engine.imaging.overlap import count_voxels
from fusion_engine.multiatlas.pipeline import RegisteredFrame
from fusion_engine.multiatlas.result import Segmentation
from fusion_engine.registration.atlases import Atlas

# A contact is the largest area in which a label touches one boundary, over its volume to the power of 2/3.
# It is 0.4 for a sphere that has lost 3% of its volume, and 1.9 for a hemisphere.
_MIN_CONTACT, _CONTACT_RATIO = 0.4, 1.25  # a cut exceeds the atlases' largest contact times the ratio by the minimum
# Of the atlases' median `Anatomy.depth`. A stack of a heart normally ends at its base, so there only this tells a cut.
_MIN_DEPTH_RATIO = 0.5
_SPARSE_SPACING_MM = 5  # between such slices, it is chance whether the anatomy ends in the last or the next to last
_MIN_VOXELS = 100  # the contact and size of a smaller structure are noise
_MAX_EXCLUDED_FRACTION = 0.3  # of the warped atlases' label; a mask that follows the organ's outline excludes less
_EXCLUDED_ATLAS_COUNT = 4  # enough to measure that fraction
_MAX_BLANK_CONTRAST = 0.02  # of the median slice's range of intensities
_SIZE_RANGE_RATIO = 1.3  # an implausible size is at least this far outside the atlases' range
_PRIOR_LOG_DEVIATION, _PRIOR_ATLAS_COUNT = 0.4, 3  # a few atlases underestimate how much sizes vary
_MAX_LABEL_MAP_VALUES, _MIN_REPEAT_FRACTION = 64, 0.5  # an 8-bit scan has more values, and a noisy one fewer repeats
_SAMPLE_ROWS = 2000
_PLANE_AXES = (1, 2), (0, 2), (0, 1)  # of the planes across z, y and x


class Anatomy(NamedTuple):
    """The measures of a label map by which a target is compared with the atlases."""

    volumes: np.ndarray  # mm³ per foreground label; NaN if unknown
    contacts: np.ndarray  # (2, foreground label): with the boundaries across z, and with those across y and x
    depth: float  # the labels' extent along z in mm, times its ratio to the cube root of their volume

    @classmethod
    def from_labels(cls, labels: np.ndarray, grid: Grid, label_count: int, is_missing: Sequence[np.ndarray]) -> Self:
        """Measure `labels`. `is_missing` has, per axis, a flag for each plane and for one more on either side."""
        counts, areas = count_voxels(labels, label_count)[1:], np.zeros((2, label_count))
        for axis, flags in enumerate(is_missing):
            for index in np.flatnonzero(flags[:-2] | flags[2:]) if grid.shape[axis] > 1 else ():
                area = count_voxels(labels.take(index, axis), label_count) * grid.voxel_volume / grid.spacing[axis]
                areas[min(axis, 1)] = np.maximum(areas[min(axis, 1)], area)
        volumes = counts * grid.voxel_volume
        contacts = areas[:, 1:] / np.where(counts >= _MIN_VOXELS, volumes, np.inf) ** (2 / 3)
        extent = (np.ptp(find_label_bounds(labels)[0]) + 1) * grid.spacing[0]
        return cls(volumes, contacts, extent**2 / np.cbrt(max(volumes.sum(), grid.voxel_volume)))

    @classmethod
    def from_atlas(cls, atlas: Atlas, label_count: int) -> Self:
        offsets = np.rint(atlas.grid.to_index(atlas.label_grid.to_world(np.zeros(3)))).astype(int)
        starts, stops = np.maximum(offsets, 0), np.minimum(offsets + atlas.labels.shape, atlas.grid.shape)
        labels = atlas.labels[*map(slice, starts - offsets, stops - offsets)]
        box = tuple(map(slice, starts.tolist(), stops.tolist()))
        is_outside = list(map(_mask_outside, box, atlas.grid.shape))
        is_blank = _embed_flags(_mask_blank_planes(atlas.intensities[0][_expand_box(box)], True), is_outside)
        is_missing = list(map(np.logical_or, is_outside, is_blank))
        if atlas.grid.spacing[0] >= _SPARSE_SPACING_MM:
            is_missing[0] = dilate_mask(is_missing[0], [1])
        anatomy = cls.from_labels(labels, atlas.grid, label_count, is_missing)
        is_complete = atlas.mask_annotated(label_count)[1:] & (atlas.known is None)
        return anatomy._replace(volumes=np.where(is_complete, anatomy.volumes, np.nan))


_atlas_anatomies: WeakKeyDictionary[Atlas, Anatomy] = WeakKeyDictionary()


def measure_atlas(atlas: Atlas, label_count: int) -> Anatomy:
    """Return the cached `Anatomy` of `atlas`."""
    if atlas not in _atlas_anatomies:
        _atlas_anatomies[atlas] = Anatomy.from_atlas(atlas, label_count)
    return _atlas_anatomies[atlas]


def measure_excluded_fractions(registered: RegisteredFrame) -> np.ndarray | None:
    """Return `QualityMetrics.excluded_fractions`, or None if every voxel of the frame may get a label."""
    problem, target = registered.problem, registered.target
    if problem.mask is None:
        return None
    order, labels = find_canonical_reordering(target.grid), problem.labels[:_EXCLUDED_ATLAS_COUNT]
    is_masked = ~problem.mask & (target.mask is not None and ~order.reorder_view(target.mask)[registered.warped.box])
    counts = [
        np.bincount(labels[:, is_excluded].ravel(), minlength=problem.n_labels)
        for is_excluded in (is_masked, ~problem.mask & ~is_masked)
    ]
    return (counts / np.maximum(count_voxels(labels, problem.n_labels), 1))[:, 1:]


def find_missing_anatomy(frame: Scan, result: Segmentation, atlases: Sequence[Anatomy]) -> dict[str, np.ndarray]:
    """Flag the foreground labels that the mask, blank slices or the field of view of `frame` cut off, by cause."""
    order, labels = find_canonical_reordering(frame.grid), result.probabilities.label_indices
    label_count = len(result.label_values)
    max_contacts = _CONTACT_RATIO * np.max([atlas.contacts for atlas in atlases], axis=0) + _MIN_CONTACT
    min_depth = _MIN_DEPTH_RATIO * np.median([atlas.depth for atlas in atlases])

    def mask_cut_labels(is_missing: Sequence[np.ndarray], min_depth: float) -> np.ndarray:
        if not any(flags.any() for flags in is_missing):
            return np.zeros(label_count - 1, bool)
        _, contacts, depth = Anatomy.from_labels(labels, order.grid, label_count, is_missing)
        is_cut = (contacts > max_contacts).any(axis=0) | ((contacts[0] > _MIN_CONTACT) & (depth < min_depth))
        return is_cut | _mask_interrupted_labels(labels, label_count, is_missing)

    excluded = result.quality_metrics and result.quality_metrics.excluded_fractions
    is_masked, is_filled = (np.zeros((2, label_count - 1)) if excluded is None else excluded) > _MAX_EXCLUDED_FRACTION
    is_outside = [_mask_outside(extent, size) for extent, size in zip(result.box, order.grid.shape)]
    box = _expand_box(result.box)
    if frame.mask is not None:
        mask = order.reorder_view(frame.mask)[box]
        is_masked |= mask_cut_labels(_embed_flags((~mask.any(axes) for axes in _PLANE_AXES), is_outside), min_depth)
    valid = True if frame.image.valid is None else order.reorder_view(frame.image.valid)[box]
    blank_planes = _mask_blank_planes(order.reorder_view(frame.image.voxels)[box], valid)
    is_blank = mask_cut_labels(_embed_flags(blank_planes, is_outside), min_depth)
    is_explained = is_masked.any() or is_blank.any()
    is_beyond_view = mask_cut_labels(is_outside, 0 if is_explained else min_depth) | (is_filled & ~is_blank)
    return {"the mask": is_masked, "blank slices": is_blank, "the field of view": is_beyond_view}


def compute_size_ratios(volumes: np.ndarray, atlas_volumes: np.ndarray, max_deviations: float) -> np.ndarray:
    """Return the ratio of each implausible one of `volumes` to the mean of its (atlas, item) `atlas_volumes`.

    A volume gets NaN if it is near the atlases' range, or within `max_deviations` standard deviations of their mean,
    on a log scale. So does a volume of 0 that some atlas has too.
    """
    known = np.ma.masked_invalid(atlas_volumes)
    logs = np.ma.log(known)  # masks the atlases that lack an item
    count = logs.count(axis=0)
    variance = (count * logs.var(axis=0) + _PRIOR_ATLAS_COUNT * _PRIOR_LOG_DEVIATION**2) / (
        count + _PRIOR_ATLAS_COUNT - 1
    )
    max_ratio = np.ma.exp(max_deviations * np.ma.sqrt(variance * (1 + 1 / np.maximum(count, 1))))
    center = np.ma.exp(logs.mean(axis=0))
    lower = np.ma.minimum(center / max_ratio, known.min(axis=0) / _SIZE_RANGE_RATIO)
    upper = np.ma.maximum(center * max_ratio, known.max(axis=0) * _SIZE_RANGE_RATIO)
    return np.where(
        np.ma.filled((volumes < lower) | (volumes > upper), False), (volumes / center).filled(np.nan), np.nan
    )


def is_label_map(voxels: np.ndarray, label_count: int) -> bool:
    """Return whether (z, y, x) `voxels` form constant regions of as few values as a label map has."""
    rows = voxels.reshape(-1, voxels.shape[-1])
    rows = rows[:: len(rows) // _SAMPLE_ROWS + 1]
    values, counts = np.unique(rows, return_counts=True)
    if not 1 < len(values) <= max(label_count, _MAX_LABEL_MAP_VALUES):
        return False
    is_foreground = rows[:, 1:] != values[counts.argmax()]
    return np.count_nonzero(is_foreground & (rows[:, 1:] == rows[:, :-1])) > _MIN_REPEAT_FRACTION * is_foreground.sum()


def _mask_outside(extent: slice, size: int) -> np.ndarray:
    """Flag which of the planes of `extent`, and of one more on either side, are outside an axis of `size`."""
    indices = np.arange(extent.start - 1, extent.stop + 1)
    return (indices < 0) | (indices >= size)


def _expand_box(box: Sequence[slice]) -> tuple[slice, ...]:
    return tuple(slice(max(extent.start - 1, 0), extent.stop + 1) for extent in box)


def _embed_flags(plane_flags: Iterable[np.ndarray], is_outside: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Extend the flags of the planes of an expanded box, per axis, with False for those that are outside the image."""
    embedded = [np.zeros_like(flags) for flags in is_outside]
    for destination, outside, flags in zip(embedded, is_outside, plane_flags):
        destination[~outside] = flags
    return embedded


def _mask_blank_planes(voxels: np.ndarray, valid: np.ndarray | bool) -> Iterator[np.ndarray]:
    """Yield, per axis, which planes of `voxels` have no contrast or no `valid` voxel."""
    low, high = voxels.min(), voxels.max()
    for axes in _PLANE_AXES:
        highest, lowest = voxels.max(axes, initial=low, where=valid), voxels.min(axes, initial=high, where=valid)
        contrast = np.maximum(highest.astype(float) - lowest, 0)
        yield contrast <= _MAX_BLANK_CONTRAST * np.median(contrast)


def _mask_interrupted_labels(labels: np.ndarray, label_count: int, is_missing: Sequence[np.ndarray]) -> np.ndarray:
    """Flag the foreground labels that are on both sides of a run of missing planes."""
    is_interrupted = np.zeros(label_count, bool)
    for axis, flags in enumerate(is_missing):
        content = np.flatnonzero(~flags[1:-1])
        for gap in np.flatnonzero(np.diff(content) > 1):
            before, after = (count_voxels(labels.take(index, axis), label_count) for index in content[gap : gap + 2])
            is_interrupted |= (before > 0) & (after > 0)
    return is_interrupted[1:]
