"""Merge the basins of a frame into objects."""

from collections.abc import Mapping

import numpy as np

from fusion_engine.pixel_classification.objects.basins import BasinGraph
from fusion_engine.pixel_classification.objects.distances import kernels

_MIN_PROMINENCE = 1.0  # in pixels; distances on a grid vary by up to this much along a ridge
_CUT_FRACTION = 0.5  # of the minimum area, for an object that lies partly outside the image
_MIN_AREA_FRACTION = 0.1  # of a typical object's area, if there are no training objects; a third of its diameter


def merge_basins(graph: BasinGraph, neck_ratio: float, min_areas: Mapping[int, float]) -> np.ndarray:
    """Return each basin's object number, from 1 in raster order; 0 for a basin of no object.

    An object whose largest cross-section is under its group's entry in `min_areas` joins a neighbour, or is removed.
    """
    roots = np.arange(len(graph.peaks), dtype=np.int32)
    if not len(roots):
        return roots
    prominence = max(_MIN_PROMINENCE, graph.slice_step / 2)
    kernels.merge_shallow_basins(graph.pairs, graph.saddles, graph.peaks, float(neck_ratio), prominence, roots)
    areas, limits = _measure_cross_sections(graph, roots), np.zeros(len(roots))
    for group in np.unique(graph.groups).tolist():
        members = graph.groups == group
        default = _MIN_AREA_FRACTION * compute_typical_area(areas[members & (areas > 0)])
        limits[members] = min_areas.get(group, default)
    limits[roots[graph.is_cut]] *= _CUT_FRACTION
    # A peak of 0 always merges, and one of infinity never does.
    peaks = np.where(areas < limits, np.float32(0), np.float32(np.inf))
    kernels.merge_shallow_basins(graph.pairs, graph.saddles, peaks, 1.0, 0.0, roots)
    is_kept = (_measure_cross_sections(graph, roots) >= limits)[roots]
    kept_roots, first_basins = np.unique(roots[is_kept], return_index=True)
    numbers = np.zeros(len(roots), np.int32)
    numbers[kept_roots[np.argsort(first_basins)]] = np.arange(1, len(kept_roots) + 1)
    return numbers[roots]


def compute_typical_area(areas: np.ndarray) -> float:
    """Return the median of `areas` weighted by diameter, which neither many specks nor a few clumps decide."""
    areas = np.sort(areas)
    weights = np.cumsum(np.sqrt(areas))
    return float(areas[np.searchsorted(weights, weights[-1] / 2)])


def _measure_cross_sections(graph: BasinGraph, roots: np.ndarray) -> np.ndarray:
    """Return the largest area in one slice of the tree of each root basin; 0 for the other basins."""
    depth = int(graph.slices[-1]) + 1
    sections, indices = np.unique(roots.astype(np.int64) * depth + graph.slices, return_inverse=True)
    largest = np.zeros(len(roots))
    np.maximum.at(largest, sections // depth, np.bincount(indices, graph.areas))
    return largest
