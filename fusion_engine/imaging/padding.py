"""Detect fill: a constant value that stands for "outside the field of view".

A constant region may also be a background, whose outline is anatomy, or clipped signal. It is fill if the file
declares its value, if it ends as abruptly and regularly as a field of view does, or if its value is far from all
intensities. Most images are ruled out from a small sample, without importing SciPy.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import isfinite

import numpy as np

from fusion_engine.imaging.intensity_sample import WINDOW, IntensitySample
from fusion_engine.imaging.masks import dilate_mask
from fusion_engine.imaging.outlines import is_large_ellipse, is_polygon, is_rectilinear, trace_outline

_PLANE_PROBES = 5  # per side of a plane: few planes that are not constant pass so many
_MAX_ADJACENT_FRACTION = 0.25  # of the plane next to a border has its value; an object's outline only touches it
_THIN_BORDER = 0.02  # fraction of the axis: scanners leave a few black rows, which affect no statistic
_OUTLIER_GAP = 0.25  # robust ranges between a fill of any shape and all intensities
_NOISE_FREE_GAP = 4.0  # ranges: a value this far from a drawing's levels is not one of them
_BLANK_VALUES = (0, -1000, -1024)  # black and air: what replaces the surroundings of a masked organ
_MIN_AREA, _MAX_AREA = 0.009, 0.75  # of the image: less has no evident shape, and more surrounds an organ
_MIN_BACKGROUND_AREA = 0.17  # of the image: a smaller region at the level of the background affects no statistic
_MIN_SLICE_FRACTION = 0.65  # of the slices have a fill; a dark region is constant in only some
_MIN_PERIMETER_FRACTION = 0.25  # of a slice's edge: a saturated object touches less
_MAX_AREA_VARIATION = 0.1  # between slices: a field of view is a cylinder, and an object is not
_MIN_TILE_SIDE, _MIN_TILE_DENSITY = 12, 0.9  # a missing tile's size in pixels, and its share of its bounding box
_BLENDING_SLICES = 8  # enough to measure that layer
_BLENDED_RATIO = 0.85  # the first layer's distance from the fill value, to the second's, if interpolation mixed them
_SLIVER_GAP = 0.75  # ranges between a fill too thin to have a shape and the intensities; CT's -3024 is about 1 away
_MIN_SURFACE_FRACTION = 0.1  # of the image's faces have such a fill; an object that the image cuts covers less
_RAMP_LAYERS = 2, 6  # pixels from a region: beyond a blended layer, and beyond the blur of an object's edge
_MAX_RAMP_RATIO = 0.75  # the near layer's distance from the region's value, to the far one's, if the signal is clipped


def find_fill(
    values: np.ndarray, declared_value: float | None = None, skipped_values: Sequence[float] = ()
) -> np.ndarray | None:
    """Return the mask of the fill in the (z, y, x) `values` of one channel, or None if there is none.

    `values` may have any real dtype and hold NaN, which is never fill. A constant image has no fill. Regions of
    `skipped_values` are not analysed, so they are fill only as entire planes or as `declared_value`.
    """
    if 2 * min(values.shape[1:]) < len(values) and min(values.shape[1:]) < max(values.shape[1:]) / 2:
        axis = int(np.argmin(values.shape))  # outlines are judged in the slices of a stack, whatever its axis order
        fill = find_fill(values.swapaxes(0, axis), declared_value, skipped_values)
        return None if fill is None else np.ascontiguousarray(fill.swapaxes(0, axis))
    if min(values.shape[1:]) < WINDOW:
        return None
    sample = IntensitySample(values)
    kept = _select_content_planes(values, sample, declared_value)
    if kept is None:
        return _find_fill_regions(values, sample, declared_value, skipped_values)
    fill, content = np.ones(values.shape, bool), np.ix_(*kept)
    inner_fill = find_fill(values[content], declared_value, skipped_values)
    fill[content] = False if inner_fill is None else inner_fill
    return fill


def find_slice_fill(
    planes: np.ndarray, declared_value: float | None = None, skipped_values: Sequence[float] = ()
) -> np.ndarray | None:
    """Do as `find_fill` does for one (channel, y, x) slice of a stack that is not constant as a whole.

    The result has the shape of `planes`. A slice that is constant in every channel is all fill.
    """
    if (planes[:, len(planes[0]) // 2] == planes[:, 0, :1]).all() and (planes == planes[:, :1, :1]).all():
        return np.ones(planes.shape, bool)
    masks = [find_fill(plane[None], declared_value, skipped_values) for plane in planes]
    if all(mask is None for mask in masks):
        return None
    return np.stack([np.zeros(planes.shape[1:], bool) if mask is None else mask[0] for mask in masks])


def _select_content_planes(
    values: np.ndarray, sample: IntensitySample, declared_value: float | None
) -> list[np.ndarray] | None:
    """Return, per axis, which planes are not part of a border, a gap or a blank slice; None if all are kept."""
    stacks = values, values.swapaxes(0, 1), values.transpose(2, 0, 1)
    runs = []
    for axis, planes in enumerate(stacks):
        for start, stop, value in _iter_candidate_runs(planes, sample, declared_value):
            is_constant = (planes[start:stop] == value).all(axis=(1, 2))
            runs += [(axis, start + first, start + last, value) for first, last in _iter_true_runs(is_constant)]
    if not runs:
        return None
    kept = [np.ones(size, bool) for size in values.shape]
    for value in {run[3] for run in runs}:
        content, value_runs = [np.ones(size, bool) for size in values.shape], [run for run in runs if run[3] == value]
        for axis, start, stop, _ in value_runs:
            content[axis][start:stop] = False
        if not all(mask.any() for mask in content):
            return None
        for axis, start, stop, _ in value_runs:
            rows, columns = (mask for other, mask in enumerate(content) if other != axis)
            adjacent = [stacks[axis][i][rows][:, columns] for i in (start - 1, stop) if 0 <= i < values.shape[axis]]
            if all(np.mean(plane == value) <= _MAX_ADJACENT_FRACTION for plane in adjacent):
                kept[axis][start:stop] = False
    return kept if all(mask.any() for mask in kept) and not all(mask.all() for mask in kept) else None


def _iter_candidate_runs(
    planes: np.ndarray, sample: IntensitySample, declared_value: float | None
) -> Iterator[tuple[int, int, float]]:
    """Yield the start, stop and value of each run of `planes` that a few probes and `sample` do not rule out."""
    count, height, width = planes.shape
    levels = planes[:, height // 2, width // 2]
    is_constant = (levels == planes[:, height // 3, width // 5]) & (levels == planes[:, -1 - height // 3, -1])
    if count == 1 or not np.count_nonzero(is_constant):
        return
    side = _PLANE_PROBES if min(height, width) > 1 else _PLANE_PROBES**2
    indices = is_constant.nonzero()[0]
    if len(indices) > count / 4:  # many planes of a constant background are cheaper to exclude by their value
        for value in set(levels[indices].tolist()) - {declared_value}:
            if sample.surrounds_object(value):
                indices = indices[levels[indices] != value]
    probes = planes[indices, :: height // side + 1, :: width // side + 1]
    indices = indices[(probes == levels[indices, None, None]).all(axis=(1, 2))].tolist()
    for (_, value), run in groupby(enumerate(indices), lambda pair: (pair[1] - pair[0], levels.item(pair[1]))):
        start, stop = (members := list(run))[0][1], members[-1][1] + 1
        is_thin_border = (start == 0 or stop == count) and stop - start < _THIN_BORDER * count
        if value == declared_value or not (
            not isfinite(value)
            or (is_thin_border and sample.is_background_level(value))
            or sample.surrounds_object(value)
            or _is_drawing_level(sample, value)
        ):
            yield start, stop, value


def _iter_true_runs(mask: np.ndarray) -> Iterator[tuple[int, int]]:
    padded = np.concatenate([[False], mask, [False]])
    changes = (padded[1:] != padded[:-1]).nonzero()[0].tolist()
    return zip(changes[::2], changes[1::2])


def _find_fill_regions(
    values: np.ndarray, sample: IntensitySample, declared_value: float | None, skipped_values: Sequence[float]
) -> np.ndarray | None:
    """Return the mask of the fill that is not made of entire planes."""
    fill_values = [
        value
        for value, volume in sample.list_region_values()
        if value not in (declared_value, *skipped_values) and _is_fill(values, sample, value, volume)
    ]
    fill_values += [
        value
        for value in sample.list_extreme_values()
        if value not in (declared_value, *skipped_values, *fill_values) and _is_outlier_sliver(values, sample, value)
    ]
    masks = [_mask_regions(values, value) for value in fill_values]
    if declared_value is not None and (is_declared := values == declared_value).any():
        masks.append(_mask_regions(values, declared_value))
        if sample.measure_gap(declared_value) > _OUTLIER_GAP:  # otherwise, interior voxels may be intensities
            masks.append(is_declared)
    if not masks:
        return None
    fill = np.logical_or.reduce(masks)
    return fill if fill.any() and not fill.all() else None


def _is_drawing_level(sample: IntensitySample, value: float) -> bool:
    """Return whether the image is a noise-free drawing, of which `value` may be one level."""
    return not sample.is_noisy(value) and (value == 0 or sample.measure_gap(value) < _NOISE_FREE_GAP)


def _is_fill(values: np.ndarray, sample: IntensitySample, value: float, volume: float) -> bool:
    """Return whether the regions of `value`, a `volume` fraction of the image, are fill. Two slices decide."""
    may_be_outlier = value not in _BLANK_VALUES and sample.measure_gap(value) > _OUTLIER_GAP
    min_area = _MIN_BACKGROUND_AREA if sample.is_background_level(value) else _MIN_AREA
    may_be_regular = min_area < volume < _MAX_AREA
    if not (may_be_outlier or may_be_regular) or _is_drawing_level(sample, value):
        return False
    areas = sample.measure_areas(value)

    def select_slices(max_area: float) -> list[np.ndarray]:
        eligible = [z for z, area in zip(sample.slice_indices, areas) if 0 < area < max_area]
        return [values[z] for z in sorted({eligible[len(eligible) * third // 3] for third in (1, 2) if eligible})]

    def is_field_of_view(plane: np.ndarray) -> bool:
        outside = plane == value
        if np.count_nonzero(outside[1:] & outside[:-1]) < min_area / 2 * plane.size:
            return False
        outline, is_cylinder = trace_outline(outside), max(areas) - min(areas) < _MAX_AREA_VARIATION
        return (
            (is_cylinder and is_large_ellipse(outline, plane.shape))
            or (is_polygon(outline, outside) and not _is_clipped(plane, value))
            or is_rectilinear(outside)
        )

    if may_be_outlier and any(_is_outlier_surround(plane, value) for plane in select_slices(1)):
        return True
    is_consistent = np.count_nonzero(areas) >= _MIN_SLICE_FRACTION * len(areas)
    planes = select_slices(_MAX_AREA) if may_be_regular and is_consistent else []
    return bool(planes) and all(map(is_field_of_view, planes))


def _is_outlier_sliver(values: np.ndarray, sample: IntensitySample, value: float) -> bool:
    """Return whether `value` is far from all intensities and lines the image's faces, as after a slight rotation.

    In a single slice, a positive value may as well be saturated objects.
    """
    if value in _BLANK_VALUES or (value > 0 and len(values) == 1):
        return False
    if sample.measure_isolation(value) < _SLIVER_GAP or _is_drawing_level(sample, value):
        return False
    faces = [values.take((0, -1), axis).ravel() for axis in range(3) if values.shape[axis] > 1]
    return bool(np.mean(np.concatenate(faces) == value) >= _MIN_SURFACE_FRACTION)


def _is_outlier_surround(plane: np.ndarray, value: float) -> bool:
    """Return whether `value` covers much of the edge of `plane`, and is far from all of its intensities."""
    outside = plane == value
    if np.concatenate([outside[0], outside[-1], outside[:, 0], outside[:, -1]]).mean() < _MIN_PERIMETER_FRACTION:
        return False
    intensities = plane[~dilate_mask(outside, (2, 2)) & np.isfinite(plane)].astype(float)
    if not intensities.size:
        return False
    low, high = np.percentile(intensities, (1, 99))
    gap = np.abs(intensities - float(value)).min()
    return bool(gap > _OUTLIER_GAP * (high - low)) and not _is_clipped(plane, value)


def _is_clipped(plane: np.ndarray, value: float) -> bool:
    """Return whether the intensities of `plane` approach `value` gradually, as around a saturated object.

    Only a positive value can be saturation. Signal also fades towards a fill of 0, and resampling blurs any fill.
    """
    if value <= 0:
        return False
    distances, regions = [], _select_fill_components(plane == value)
    for radius in _RAMP_LAYERS:
        inner = dilate_mask(regions, (radius - 1, radius - 1))
        layer = plane[dilate_mask(inner, (1, 1)) & ~inner & np.isfinite(plane)]
        distances.append(np.median(np.abs(layer.astype(float) - value)) if layer.size else np.nan)
    return bool(distances[0] < _MAX_RAMP_RATIO * distances[1])


def _mask_regions(values: np.ndarray, value: float) -> np.ndarray:
    """Mask the regions of `value` that touch the edge of a slice or are missing tiles, and any blended layer."""
    fill, previous = np.zeros(values.shape, bool), np.empty(0, bool)
    for z, plane in enumerate(values):
        is_equal = plane == value  # the same in every slice of a CT scan
        fill[z] = fill[z - 1] if np.array_equal(is_equal, previous) else _select_fill_components(is_equal)
        previous = is_equal
    slices = np.s_[:: -(-len(values) // _BLENDING_SLICES)]
    dilated = dilate_mask(fill[slices], (0, 1, 1))
    layers = dilated & ~fill[slices], dilate_mask(dilated, (0, 1, 1)) & ~dilated
    first, second = (np.abs(values[slices][layer].astype(float) - value) for layer in layers)
    first, second = first[np.isfinite(first)], second[np.isfinite(second)]
    is_blended = first.size and second.size and first.mean() < _BLENDED_RATIO * second.mean()
    return dilate_mask(fill, (1, 1, 1)) if is_blended else fill


def _select_fill_components(mask: np.ndarray) -> np.ndarray:
    """Return the connected components of a 2D `mask` that touch its edge or are large rectangles."""
    from scipy import ndimage

    components, count = ndimage.label(mask)
    sizes, is_fill = np.bincount(components.ravel()), np.zeros(count + 1, bool)
    is_fill[components[[0, -1]]] = is_fill[components[:, [0, -1]]] = True
    boxes = ndimage.find_objects(components)
    for index in np.flatnonzero(sizes[1:] >= _MIN_TILE_SIDE**2):
        is_fill[index + 1] |= sizes[index + 1] >= _MIN_TILE_DENSITY * components[boxes[index]].size
    is_fill[0] = False
    return is_fill[components]
