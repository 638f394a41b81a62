"""Reduce a frame to a graph of watershed basins, one slice at a time.

The height of a voxel is its distance to the surface of its region, or less near a predicted boundary. A basin is the
part of a slice that ascends to one peak, and an edge holds the saddle between two adjacent basins. The graph has the
connectivity of the whole volume at every height, so the objects do not depend on any division into slabs or tiles.
"""

from collections.abc import Callable
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusion_engine.core.geometry import Spacing
from fusion_engine.pixel_classification.objects.distances import (
    ROWS_PER_CHUNK,
    ReadSlice,
    compute_distances,
    iter_slice_counts,
    kernels,
)
from fusion_engine.pixel_classification.objects.model import BOUNDARY, INTERIOR
from fusion_engine.runtime.pool import map_chunks, map_parallel

_IN_PLANE_SHIFTS = ((0, 1), (1, -1), (1, 0), (1, 1))  # pixels that share an edge or a corner are connected
_BATCH_PIXELS = 2**23  # of the slices in progress; bounds memory
_HASH_SIZE = 2**14  # several times the basin pairs along a row
# The outline is smoother than the predicted interior, so the interior decides only where it is far narrower.
_INTERIOR_WEIGHT = 2
_PIXELS_PER_PAIR = 32  # sets the initial capacity of an edge list


class BasinGraph(NamedTuple):
    """The basins of one frame in raster order of their peaks, and their edges by descending saddle."""

    peaks: np.ndarray
    areas: np.ndarray
    groups: np.ndarray  # the class; edges join only basins of one group
    is_cut: np.ndarray  # the basin touches the edge of its slice
    slices: np.ndarray  # the z index
    pairs: np.ndarray  # (edge, 2) basin indices
    saddles: np.ndarray
    slice_step: float  # 0 for a 2D image


class _Slice(NamedTuple):
    basins: np.ndarray  # (y, x) basin numbers from 1, and 0 outside the objects
    heights: np.ndarray
    nodes: tuple[np.ndarray, ...]  # the first four fields of `BasinGraph`


def build_basin_graph(
    read_classes: ReadSlice,
    depth: int,
    spacing: Spacing,
    boundary_width: float,
    write_basins: Callable[[np.ndarray], None],
    scratch: Path | None = None,
) -> BasinGraph:
    """Build the graph of unsigned classes, of which 0 is the background, and pass on each slice's basin numbers.

    With a `boundary_width`, the classes are INTERIOR and BOUNDARY, which form one group.
    """
    readers = [read_classes]
    if boundary_width:
        readers = [lambda z: read_classes(z) != 0, lambda z: read_classes(z) == INTERIOR]

    def flood_slice(item: tuple[int, tuple[np.ndarray, ...]]) -> _Slice:
        return _find_basins(*_compute_heights(read_classes(item[0]), item[1], spacing, boundary_width))

    nodes: list[tuple[np.ndarray, ...]] = []
    edges: list[tuple[np.ndarray, np.ndarray]] = []
    previous: list[tuple[int, _Slice]] = []  # the last slice of the previous batch
    offsets = [0]  # the index of each slice's first basin
    batch_size = max(1, _BATCH_PIXELS // read_classes(0).size)
    for batch in batched(
        enumerate(zip(*(iter_slice_counts(read, depth, scratch) for read in readers))), batch_size, strict=False
    ):
        slices = dict([*previous, *zip((z for z, _ in batch), map_parallel(flood_slice, batch))])
        for z, _ in batch:
            write_basins(slices[z].basins)
            nodes.append(slices[z].nodes)
            offsets.append(offsets[-1] + len(nodes[-1][0]))
        contacts = [(z, z, shift) for z, _ in batch for shift in _IN_PLANE_SHIFTS]
        contacts += [(z - 1, z, (0, 0)) for z, _ in batch if z]
        edges += _list_edges(slices, contacts, offsets)
        previous = [slices.popitem()]
        del slices
    peaks, areas, groups, is_cut = map(np.concatenate, zip(*nodes))
    pairs, saddles = map(np.concatenate, zip(*edges))
    del nodes, edges, previous
    order = np.argsort(-saddles, kind="stable")
    z_indices = np.repeat(np.arange(depth, dtype=np.int32), np.diff(offsets))
    return BasinGraph(peaks, areas, groups, is_cut, z_indices, pairs[order], saddles[order], spacing[0] * (depth > 1))


def _compute_heights(
    classes: np.ndarray, slice_counts: tuple[np.ndarray, ...], spacing: Spacing, boundary_width: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the heights and the groups of one slice."""
    active = classes != 0
    if not boundary_width:
        return compute_distances(classes, slice_counts[0], active, spacing), np.ascontiguousarray(classes)
    heights = compute_distances(classes == INTERIOR, slice_counts[1], active, spacing)
    np.negative(heights, out=heights, where=classes == BOUNDARY)
    heights += boundary_width  # now the distance to the surface or contact that the interior implies
    heights *= _INTERIOR_WEIGHT
    np.minimum(heights, compute_distances(active, slice_counts[0], active, spacing), out=heights)
    return heights, active.view(np.uint8)


def _find_basins(heights: np.ndarray, groups: np.ndarray) -> _Slice:
    basins, count = np.empty(heights.shape, np.int32), np.zeros(1, np.int64)
    map_chunks(lambda *rows: kernels.find_ascents(heights, groups, *rows, basins), len(basins), ROWS_PER_CHUNK)
    kernels.number_basins(basins.ravel(), count)
    nodes = np.full(count, -np.inf, np.float32), np.zeros(count, np.int32), np.zeros(count, groups.dtype)
    kernels.measure_basins(basins.ravel(), heights.ravel(), groups.ravel(), *nodes)
    is_cut = np.zeros(count + 1, bool)
    is_cut[basins[[0, -1]]] = is_cut[basins[:, [0, -1]]] = True
    return _Slice(basins, heights, (*nodes, is_cut[1:]))


def _list_edges(
    slices: dict[int, _Slice], contacts: list[tuple[int, int, tuple[int, int]]], offsets: list[int]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the basin indices and the saddles of each contact: two slice indices and a (dy, dx) shift."""

    def list_contact(contact: tuple[int, int, tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
        first_z, second_z, shift = contact
        first, second = slices[first_z], slices[second_z]
        pairs, saddles = _find_saddles(first, second, shift)
        is_same_group = first.nodes[2][pairs[:, 0] - 1] == second.nodes[2][pairs[:, 1] - 1]
        bases = np.array([offsets[first_z] - 1, offsets[second_z] - 1], np.int32)
        return pairs[is_same_group] + bases, saddles[is_same_group]

    return map_parallel(list_contact, contacts)


def _find_saddles(first: _Slice, second: _Slice, shift: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    count, capacity = np.zeros(1, np.int64), first.basins.size // _PIXELS_PER_PAIR
    while True:
        pairs, saddles = np.empty((capacity, 2), np.int32), np.empty(capacity, np.float32)
        recent = np.full(_HASH_SIZE, -1, np.int64)
        kernels.find_saddles(first[:2], second[:2], (*shift, first is second), recent, pairs, saddles, count)
        if count[0] <= capacity:
            return pairs[: count[0]], saddles[: count[0]]
        capacity = int(count[0])
