"""The Euclidean distance from each voxel to the surface of its region, in 3D but one slice at a time.

A region is the set of voxels with one key. The edges of the image are no surface, since objects continue beyond them.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fusion_engine.core.geometry import Spacing
from fusion_engine.kernels.loader import Precompiled
from fusion_engine.pixel_classification.objects.spool import SliceSpool
from fusion_engine.runtime.pool import check_cancelled, map_chunks

type ReadSlice = Callable[[int], np.ndarray]

ROWS_PER_CHUNK = 256  # trades load balance between threads against the overhead per call
kernels = Precompiled("objects")
_NO_SLICE_COUNTS = np.empty((0, 0), np.uint8)


def iter_slice_counts(read_keys: ReadSlice, depth: int, scratch: Path | None = None) -> Iterator[np.ndarray]:
    """Yield for each slice the uint8 distance in slices to another key, up to MAX_DISTANCE; empty for a 2D image."""
    if depth == 1:
        yield _NO_SLICE_COUNTS
        return
    with SliceSpool(read_keys(0).shape, np.uint8, scratch) as upward:
        for counts in _iter_run_lengths(map(read_keys, reversed(range(depth)))):
            upward.append_slice(counts)
        for z, counts in enumerate(_iter_run_lengths(map(read_keys, range(depth)))):
            yield np.minimum(counts, upward.read_slice(depth - 1 - z))


def _iter_run_lengths(slices: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    previous = next(slices)
    counts = np.full(previous.shape, kernels.MAX_DISTANCE, np.uint8)
    yield counts
    for keys in slices:
        check_cancelled()
        counts = (counts - (counts == kernels.MAX_DISTANCE)) * (keys == previous) + np.uint8(1)
        previous = keys
        yield counts


def compute_distances(keys: np.ndarray, slice_counts: np.ndarray, active: np.ndarray, spacing: Spacing) -> np.ndarray:
    """Return the float32 distances of one slice where the boolean `active` is set, and 0 elsewhere.

    `spacing` is in pixels, and at least 1 along y and x. A voxel at the surface is at 0.5.
    """
    (height, width), (step_z, step_y, step_x) = keys.shape, map(float, spacing)
    keys = np.ascontiguousarray(keys.view(np.uint8) if keys.dtype == bool else keys)
    flags = np.ascontiguousarray(active).view(np.uint8)
    seeds, distances = np.empty(keys.shape, np.float32), np.empty(keys.shape, np.float32)

    def search_chunk(start: int, stop: int) -> None:
        kernels.search_columns(seeds, flags, step_y, start, stop, distances)
        row = np.empty(width + 2 * kernels.ROW_PADDING, np.float32)
        kernels.search_rows(distances, flags, step_x, start, stop, row)

    map_chunks(lambda *rows: kernels.seed_distances(keys, slice_counts, step_z, *rows, seeds), height, ROWS_PER_CHUNK)
    map_chunks(search_chunk, height, ROWS_PER_CHUNK)
    return distances
