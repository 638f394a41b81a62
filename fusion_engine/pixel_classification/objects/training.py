"""Turn instance ids into the classes that a learner trains on, and fit the separation to the training objects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusion_engine.analysis.object_matching import match_objects, pool_object_counts
from fusion_engine.boosting.example import Example
from fusion_engine.core.geometry import Spacing
from fusion_engine.imaging.overlap import Confusion, compute_confusion, find_label_boxes
from fusion_engine.pixel_classification.objects.basins import BasinGraph, build_basin_graph
from fusion_engine.pixel_classification.objects.distances import compute_distances, iter_slice_counts
from fusion_engine.pixel_classification.objects.merging import compute_typical_area, merge_basins
from fusion_engine.pixel_classification.objects.model import (
    BACKGROUND,
    BOUNDARY,
    DEFAULT_NECK_RATIO,
    INTERIOR,
    ObjectModel,
)
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import map_parallel

_BOUNDARY_FRACTION = 0.3  # of the typical inradius: wide enough to be learned on a coarse grid
_MAX_BOUNDARY_FRACTION = 0.5  # of an object's own inradius, so that a small one keeps an interior
_MIN_BOUNDARY_PIXELS = 0.05  # fraction of the labelled object pixels; strokes inside objects have fewer
_SPECK_FRACTION = 0.01  # of the typical area: a smaller region is a stray mark, and counts in no statistic
_SMALL_PERCENTILE, _MIN_AREA_FRACTION = 5, 0.5  # the minimum area is half that of a small training object
_NECK_RATIOS = np.linspace(0.3, DEFAULT_NECK_RATIO, 11)
_F1_TOLERANCE = 0.01  # among such ratios the highest wins, since predicted outlines have wider necks than drawn ones
_SLICE_STEP_RANGE = 0.5, 16.0
_MAX_SAMPLES, _SAMPLE_SIDE, _SAMPLE_VOXELS = 8, 1536, 2**22  # bound the time of the fits


class _Objects(NamedTuple):
    """The connected objects of one example."""

    ids: np.ndarray  # (z, y, x) int32, from 1; pixels without a label have the nearest id
    areas: np.ndarray  # by id, of the largest cross-section
    is_planar: bool  # a 2D image, or a stack that is numbered slice by slice


def encode_objects(
    examples: Sequence[Example], values: np.ndarray, zooms: Sequence[float] | None = None
) -> tuple[list[Example], np.ndarray, ObjectModel]:
    """Replace instance ids by BACKGROUND, INTERIOR and BOUNDARY. Return the examples, their values and the model.

    The labels are indices into `values`. `zooms` are the examples' pixel sizes, divided by the training pixel size.
    """
    zooms = zooms or [1.0] * len(examples)
    objects = map_parallel(lambda example: _find_objects(example, values), examples)
    areas = np.concatenate([item.areas[1:] * zoom**2 for item, zoom in zip(objects, zooms)])
    if not len(areas):
        raise InputError(f"the labels of {examples[0].name} have no objects; --instances needs one id per object")
    slice_step = _estimate_slice_step(objects, zooms)
    spacings = [((slice_step or 1) / zoom, 1.0, 1.0) for zoom in zooms]
    radii = map_parallel(lambda item: _measure_inradii(*item), zip(objects, spacings))
    all_radii = np.concatenate([item[1:] * zoom for item, zoom in zip(radii, zooms)])
    width = max(1.0, _BOUNDARY_FRACTION * float(np.median(all_radii[_is_regular(areas)])))
    widths = [np.minimum(max(width / zoom, 1), _MAX_BOUNDARY_FRACTION * item) for item, zoom in zip(radii, zooms)]
    classes = map_parallel(lambda item: _draw_boundaries(*item), zip(objects, spacings, widths))
    encoded = [replace(example, labels=labels, annotated=None) for example, labels in zip(examples, classes)]
    counts = np.sum([example.count_labels(BOUNDARY + 1) for example in encoded], axis=0)
    if not counts[INTERIOR] or counts[BOUNDARY] < _MIN_BOUNDARY_PIXELS * counts[INTERIOR]:
        raise InputError(
            f"the labels of {examples[0].name} do not outline objects, which --instances needs; for scribbles or "
            "objects under 3 pixels wide, train without it and use `predict --instances`"
        )
    if not counts[BACKGROUND]:
        encoded = [replace(example, labels=np.maximum(labels, 1) - 1) for example, labels in zip(encoded, classes)]
    min_area = _choose_min_area(areas)
    samples = list(zip(objects, spacings, widths, (min_area / zoom**2 for zoom in zooms)))
    neck_ratio = _choose_neck_ratio(samples[:: -(-len(samples) // _MAX_SAMPLES)])
    return encoded, np.flatnonzero(counts), ObjectModel(width, neck_ratio, {1: min_area}, slice_step)


def describe_objects(examples: Sequence[Example], values: np.ndarray) -> ObjectModel:
    """Fit the minimum areas to the connected regions of class labels. Examples with a mask may be scribbles."""
    from scipy import ndimage

    crops = [example.crop_center(_SAMPLE_SIDE).labels for example in examples if example.mask is None]
    planes = [plane for labels in crops if labels is not None for plane in labels]
    areas: dict[int, list[np.ndarray]] = {}
    for plane in planes[:: 1 + len(planes) // (_MAX_SAMPLES + 1)]:
        for index, box in enumerate(ndimage.find_objects(plane + np.int32(1))):
            if box and values[index]:
                region = plane[box] == index
                sizes = np.bincount(ndimage.label(region, np.ones((3, 3)))[0][region])[1:]
                areas.setdefault(int(values[index]), []).append(sizes)
    return ObjectModel(min_areas={value: _choose_min_area(np.concatenate(areas[value])) for value in sorted(areas)})


def _find_objects(example: Example, values: np.ndarray) -> _Objects:
    from skimage.measure import label

    assert example.labels is not None
    ids = example.labels if values[0] == 0 else example.labels + np.uint32(1)
    if example.mask is not None:  # the edge of a mask is no boundary
        ids = np.stack([_fill_unlabelled(plane, known) for plane, known in zip(ids, example.mask)])
    overlaps = (ids[1:] > 0) & (ids[:-1] > 0)
    is_planar = 2 * np.count_nonzero(overlaps & (ids[1:] == ids[:-1])) <= np.count_nonzero(overlaps)
    components, count = np.empty(ids.shape, np.int32), 0
    for part in [slice(z, z + 1) for z in range(len(ids))] if is_planar else [slice(None)]:
        numbers, part_count = label(ids[part], return_num=True)
        components[part] = numbers
        components[part][numbers > 0] += count
        count += part_count
    areas = np.zeros(count + 1)
    for plane in components:
        np.maximum(areas, np.bincount(plane.ravel(), minlength=count + 1), out=areas)
    return _Objects(components, areas, bool(is_planar))


def _fill_unlabelled(ids: np.ndarray, known: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    if known.all() or not known.any():
        return ids * known
    return ids[tuple(ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True))]


def _is_regular(areas: np.ndarray) -> np.ndarray:
    return areas >= _SPECK_FRACTION * compute_typical_area(areas)


def _choose_min_area(areas: np.ndarray) -> float:
    return _MIN_AREA_FRACTION * float(np.percentile(areas[_is_regular(areas)], _SMALL_PERCENTILE, method="lower"))


def _estimate_slice_step(objects: Sequence[_Objects], zooms: Sequence[float]) -> float | None:
    """Return the median ratio of the objects' widths to their depths; None without 3D objects."""
    ratios = []
    for item, zoom in zip(objects, zooms):
        if not item.is_planar:
            starts, stops = find_label_boxes(item.ids, len(item.areas))
            depths, heights, widths = (stops - starts)[1:][_is_regular(item.areas[1:])].T
            ratios.append(zoom * np.sqrt(heights * widths) / depths)
    return float(np.clip(np.median(np.concatenate(ratios)), *_SLICE_STEP_RANGE)) if ratios else None


def _compute_depths(objects: _Objects, keys: np.ndarray, spacing: Spacing) -> list[np.ndarray]:
    """Return per slice the distance to the surface of the regions of `keys`, which is 0 in the background."""
    parts = keys[:, None] if objects.is_planar else keys[None]
    return [
        compute_distances(plane, slice_counts, plane != 0, spacing)
        for part in parts
        for plane, slice_counts in zip(part, iter_slice_counts(part.__getitem__, len(part)))
    ]


def _measure_inradii(objects: _Objects, spacing: Spacing) -> np.ndarray:
    radii = np.zeros(len(objects.areas), np.float32)
    for ids, depths in zip(objects.ids, _compute_depths(objects, objects.ids, spacing)):
        np.maximum.at(radii, ids[ids > 0], depths[ids > 0])
    return radii


def _draw_boundaries(objects: _Objects, spacing: Spacing, widths: np.ndarray, has_contacts: bool = True) -> np.ndarray:
    """Return the classes, given the boundary width of each id. Without `has_contacts`, only the outer boundary."""
    ids = objects.ids
    classes = (ids > 0).astype(np.uint8)
    for z, depths in enumerate(_compute_depths(objects, ids if has_contacts else ids > 0, spacing)):
        is_boundary = depths <= widths[ids[z]]
        if has_contacts and not objects.is_planar:  # a boundary may be thinner than a slice
            for neighbour in ids[max(z - 1, 0) : z + 2]:
                is_boundary |= (neighbour != ids[z]) & (neighbour > 0)
        classes[z][is_boundary & (ids[z] > 0)] = BOUNDARY
    return classes


def _choose_neck_ratio(samples: Sequence[tuple[_Objects, Spacing, np.ndarray, float]]) -> float:
    """Return the ratio that best recovers the training objects, whether a learner finds their contacts or not."""

    def score_ratios(sample: tuple[_Objects, Spacing, np.ndarray, float]) -> list[list]:
        objects, spacing, widths, min_area = sample
        objects = objects._replace(ids=_crop_sample(objects))
        results = []
        for has_contacts in (True, False):
            classes = _draw_boundaries(objects, spacing, widths, has_contacts)
            graph, overlaps = _build_graph(objects.ids, classes, spacing, float(widths.max(initial=1)))
            numbers = (np.insert(merge_basins(graph, ratio, {1: min_area}), 0, 0) for ratio in _NECK_RATIOS)
            results.append([match_objects(overlaps._replace(second=item[overlaps.second])) for item in numbers])
        return results

    counts = [result for results in map_parallel(score_ratios, samples) for result in results]
    scores = np.array([pool_object_counts(column).f1 for column in zip(*counts)])
    return round(float(_NECK_RATIOS[~(scores < scores.max() - _F1_TOLERANCE)].max()), 3)


def _crop_sample(objects: _Objects) -> np.ndarray:
    """Return the ids in a central box of at most `_SAMPLE_VOXELS`, or in one slice if they are planar."""
    depth = 1 if objects.is_planar else min(len(objects.ids), int(_SAMPLE_VOXELS ** (1 / 3)) // 2)
    side = int((_SAMPLE_VOXELS / depth) ** 0.5)
    starts = [max(0, (size - limit) // 2) for size, limit in zip(objects.ids.shape, (depth, side, side))]
    return np.ascontiguousarray(
        objects.ids[*(slice(start, start + n) for start, n in zip(starts, (depth, side, side)))]
    )


def _build_graph(ids: np.ndarray, classes: np.ndarray, spacing: Spacing, width: float) -> tuple[BasinGraph, Confusion]:
    """Return the basins of `classes`, and the overlap of each true id with each basin index + 1."""
    planes: list[np.ndarray] = []
    graph = build_basin_graph(classes.__getitem__, len(classes), spacing, width, planes.append)
    basins = np.stack(planes)
    basins += (basins > 0) * np.searchsorted(graph.slices, np.arange(len(basins))).astype(np.int32)[:, None, None]
    return graph, compute_confusion(ids, basins)
