"""Detect label maps that hold one id per object instead of one per class."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fusion_engine.boosting.example import Example

_MIN_IDS = 3  # two regions are no evidence of numbering
_MANY_IDS = 12  # so many similar regions in one image are objects, whatever their positions
_MAIN_COMPONENT_FRACTION = 0.9  # of an id's voxels: hand-drawn objects have stray pixels
_MAJORITY = 0.75  # of the ids must have a property of objects; the others may be cut, merged or occluded
_MIN_MATCH_RATE = 0.6  # of a class's regions are closest to the same id in another image
_MAX_SIZE_RATIO = 5  # to the median size, for similar objects
_MIN_COMPACTNESS = 0.68  # an ellipsoid has over 0.8, and a cortical parcel about 0.55
_MAX_IMAGES, _MAX_IDS = 12, 1000  # bound the time and memory of the pairwise comparisons
_EPSILON = 1e-12


class _Regions(NamedTuple):
    """The measurements of each foreground id of one image, in ascending order of the ids."""

    ids: np.ndarray
    is_connected: np.ndarray
    is_detached: np.ndarray  # no other id is adjacent
    sizes: np.ndarray
    compactness: np.ndarray  # the fraction of its bounding box that it fills, per axis
    positions: np.ndarray  # (id, axis): the centre of the bounding box, as a fraction of the image
    means: np.ndarray  # (id, channel), of the intensities
    deviations: np.ndarray  # (id, channel)


class _Matches(NamedTuple):
    """How the regions of one id are recognised across images."""

    by_intensity: bool
    by_position: bool  # alone, or with intensity and size; objects that are numbered in scan order may be too


def has_instance_ids(examples: Sequence[Example], values: np.ndarray) -> bool:
    """Test whether the labels, which are indices into `values`, evidently number objects.

    An object's id covers one connected region. So may a class, but its region is recognisable: by its appearance
    or position in other images or, in a single image, by being unlike the others.
    """
    if (images := _measure_single_regions(examples, values)) is None:
        return False
    matches = _match_regions(images)
    if matches is not None and not (matches.by_intensity or matches.by_position):
        return True
    largest = max(images, key=lambda regions: len(regions.ids))
    if len(largest.ids) >= _MANY_IDS:
        is_detached = largest.is_detached.mean() >= 0.5
        return _have_similar_intensities(largest) and (is_detached or _have_object_shapes(largest))
    pooled = _Regions(*map(np.concatenate, zip(*images)))
    if (matches and matches.by_intensity) or len(pooled.ids) < _MIN_IDS or pooled.is_detached.mean() < 0.5:
        return False
    return _have_similar_intensities(largest if matches else pooled) and _have_object_shapes(pooled)


def may_have_instance_ids(examples: Sequence[Example], values: np.ndarray) -> bool:
    """Test whether most ids are one compact region each, as a few objects are, whatever their appearance."""
    images = _measure_single_regions(examples, values)
    return bool(images and np.median(np.concatenate([r.compactness for r in images])) >= _MIN_COMPACTNESS)


def _measure_single_regions(examples: Sequence[Example], values: np.ndarray) -> list[_Regions] | None:
    """Measure the regions per file, or else per slice. Return None unless there are several ids, of one region each."""
    if np.count_nonzero(values) < _MIN_IDS:
        return None
    # The frames of one file show the same objects, so their agreement is no evidence of classes.
    files = list({example.name: example for example in examples}.values())[:_MAX_IMAGES]
    images = _measure_connected_regions(files, values)
    if images is None and any(example.channels.shape[1] > 1 for example in files):  # ids may restart in each slice
        slices = [e.crop_slices(z, z + 1) for e in files for z in range(e.channels.shape[1])]
        images = _measure_connected_regions(slices[:: 1 + len(slices) // _MAX_IMAGES], values)
    return images


def _measure_connected_regions(examples: Sequence[Example], values: np.ndarray) -> list[_Regions] | None:
    """Measure the examples that have foreground. Return None unless most ids are one region each."""
    images = [regions for example in examples if (regions := _measure_regions(example, values))]
    return images if images and np.concatenate([r.is_connected for r in images]).mean() >= _MAJORITY else None


def _measure_regions(example: Example, values: np.ndarray) -> _Regions | None:
    from scipy import ndimage

    assert example.labels is not None
    ids = np.where(values > 0, np.arange(1, len(values) + 1), 0).astype(np.min_scalar_type(len(values)))[example.labels]
    if example.mask is not None:
        ids *= example.mask
    rows: list[tuple[object, ...]] = []
    for index, box in enumerate(ndimage.find_objects(ids), 1):
        if box is None or len(rows) == _MAX_IDS:
            continue
        starts, stops = np.array([(axis.start, axis.stop) for axis in box]).T
        outer = tuple(map(slice, np.maximum(starts - 1, 0), stops + 1))
        region = ids[outer] == index
        component_sizes = np.bincount(ndimage.label(region, np.ones((3, 3, 3)))[0][region])
        size, intensities = component_sizes.sum(), example.channels[:, *outer][:, region]
        is_connected = component_sizes.max() >= _MAIN_COMPONENT_FRACTION * size
        is_detached = is_connected and not ids[outer][ndimage.binary_dilation(region) & ~region].any()
        compactness = (size / np.prod(stops - starts)) ** (1 / max(2, int(np.sum(stops - starts > 1))))
        geometry = size, compactness, (starts + stops) / 2 / ids.shape
        appearance = intensities.mean(axis=1, dtype=float), intensities.std(axis=1, dtype=float)
        rows.append((index, is_connected, is_detached, *geometry, *appearance))
    return _Regions(*map(np.array, zip(*rows))) if rows else None


def _match_regions(images: Sequence[_Regions]) -> _Matches | None:
    """Test whether a region's nearest one in the next image usually has its id; None if too few ids recur."""
    hits = []
    for pair in pairwise(images):
        shared_ids, *indices = np.intersect1d(pair[0].ids, pair[1].ids, return_indices=True)
        if len(shared_ids) < max(_MIN_IDS, 0.5 * min(len(regions.ids) for regions in pair)):
            continue
        first, second = map(_list_descriptors, pair)
        distances = [((a[indices[0], None] - b) ** 2).sum(axis=2) for a, b in zip(first, second)]
        combined = np.sum([distance / (distance.mean() + _EPSILON) for distance in distances[1:]], axis=0)
        hits.append([distance.argmin(axis=1) == indices[1] for distance in (*distances[:3], combined)])
    if not hits:
        return None
    is_match = np.hstack(hits).mean(axis=1) >= _MIN_MATCH_RATE
    return _Matches(any(is_match[:2]), any(is_match[2:]))


def _list_descriptors(regions: _Regions) -> list[np.ndarray]:
    """Return (id, feature) arrays: intensities, the same without the image's gain and offset, position, and size."""
    means, deviations = regions.means, regions.deviations
    spread = np.hypot(means.std(axis=0), deviations.mean(axis=0)) + _EPSILON
    normalized = np.hstack([(means - means.mean(axis=0)) / spread, deviations / spread])
    return [np.hstack([means, deviations]), normalized, regions.positions, np.log(regions.sizes)[:, None]]


def _have_object_shapes(regions: _Regions) -> bool:
    """Test whether most regions are compact and of similar size."""
    log_sizes = np.log(regions.sizes)
    has_typical_size = np.abs(log_sizes - np.median(log_sizes)) < np.log(_MAX_SIZE_RATIO)
    return bool(min(has_typical_size.mean(), np.mean(regions.compactness >= _MIN_COMPACTNESS)) >= _MAJORITY)


def _have_similar_intensities(regions: _Regions) -> bool:
    """Test whether at least half of the regions differ from some other by no more than they vary within."""
    means, deviations = regions.means, regions.deviations
    gaps = np.abs(means[:, None] - means) + np.abs(deviations[:, None] - deviations)
    is_similar = (gaps <= np.maximum(deviations[:, None], deviations)).all(axis=2)
    return bool(np.mean(is_similar.sum(axis=1) > 1) >= 0.5)
