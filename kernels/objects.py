"""The distance transform and the watershed that separate objects, one slice at a time.

The kernels do not allocate, so that `loader.py` can link them. A count is returned in an array of one element.
"""

import numpy as np

from fusion_engine.kernels._jit import inline_kernel, kernel
from fusion_engine.kernels._simd import LANES, convert, load, load_first, minimum, pack_mask, select, store_first

MAX_DISTANCE = 255  # in pixels, and in slices for a uint8 run length; it bounds the search
ROW_PADDING = MAX_DISTANCE + LANES  # on each side of the row buffer of `search_rows`
_FAR = np.float32(MAX_DISTANCE**2)
_INVERSE_DIAGONAL = np.float32(0.5**0.5)


@kernel
def seed_distances(
    keys: np.ndarray, slice_counts: np.ndarray, step_z: float, start: int, stop: int, squares: np.ndarray
) -> None:
    """Write 0 where a face neighbour in the slice has another key, and else the squared distance along z.

    `slice_counts` is the distance in slices to another key; it has no rows for a 2D image.
    """
    height, width = keys.shape
    step, half = np.float32(step_z), np.float32(0.5)
    for y in range(start, stop):
        row, above, below, out = keys[y], keys[max(y - 1, 0)], keys[min(y + 1, height - 1)], squares[y]
        for x in range(width):
            out[x] = _FAR
        if len(slice_counts):
            counts = slice_counts[y]
            for x in range(width):
                distance = max((np.float32(counts[x]) - half) * step - half, np.float32(0))
                out[x] = _FAR if counts[x] == MAX_DISTANCE else min(distance * distance, _FAR)
        for x in range(width):
            out[x] = np.float32(0) if (row[x] != above[x]) | (row[x] != below[x]) else out[x]
        for x in range(width - 1):
            out[x] = np.float32(0) if row[x] != row[x + 1] else out[x]
        shifted = out[1:]
        for x in range(width - 1):
            shifted[x] = np.float32(0) if row[x] != row[x + 1] else shifted[x]


@kernel
def search_columns(
    seeds: np.ndarray, active: np.ndarray, step: float, start: int, stop: int, squares: np.ndarray
) -> None:
    """Write min(seeds[y + k, x] + (k * step)²) over k where the uint8 `active` is set, and `seeds` elsewhere."""
    height, width = seeds.shape
    for y in range(start, stop):
        for x in range(0, width, LANES):
            index, count = y * width + x, width - x
            own = load_first(seeds, index, count)
            is_active = convert(load_first(active, index, count), np.int32) > 0
            best, offset, cost = select(is_active, own, np.float32(0)), 1, np.float32(step**2)
            while offset < height and pack_mask(best > cost):
                above = load_first(seeds, max(y - offset, 0) * width + x, count)
                below = load_first(seeds, min(y + offset, height - 1) * width + x, count)
                best = minimum(best, minimum(above, below) + cost)
                offset += 1
                cost = np.float32((offset * step) ** 2)
            store_first(squares, index, count, select(is_active, best, own))


@kernel
def search_rows(squares: np.ndarray, active: np.ndarray, step: float, start: int, stop: int, row: np.ndarray) -> None:
    """Repeat the search along x, in place, and convert to the distance to the surface; 0 where not `active`.

    `step` is at least 1, and `row` is a workspace of the width plus twice ROW_PADDING.
    """
    width = squares.shape[1]
    for x in range(len(row)):
        row[x] = _FAR
    inner = row[ROW_PADDING:]
    for y in range(start, stop):
        out, flags = squares[y], active[y]
        for x in range(width):
            inner[x] = out[x]
        for x in range(0, width, LANES):
            index, count, center = y * width + x, width - x, ROW_PADDING + x
            is_active = convert(load_first(active, index, count), np.int32) > 0
            best, offset, cost = select(is_active, load(row, center, LANES), np.float32(0)), 1, np.float32(step**2)
            while pack_mask(best > cost):
                nearest = minimum(load(row, center - offset, LANES), load(row, center + offset, LANES))
                best = minimum(best, nearest + cost)
                offset += 1
                cost = np.float32((offset * step) ** 2)
            store_first(squares, index, count, best)
        for x in range(width):
            out[x] = np.sqrt(out[x]) + np.float32(0.5) if flags[x] else np.float32(0)


@kernel
def find_ascents(heights: np.ndarray, groups: np.ndarray, start: int, stop: int, basins: np.ndarray) -> None:
    """Write -1 - the flat index of each pixel's steepest ascent within its group; 1 at a peak, and 0 in group 0.

    On a plateau, a pixel points to an earlier one, so the pointers form no cycle.
    """
    height, width = heights.shape
    for y in range(start, stop):
        for x in range(width):
            group, own = groups[y, x], heights[y, x]
            pointer, best = 1 if group else 0, np.float32(0)
            if group:
                for dy in range(-1, 2):
                    for dx in range(-1, 2):
                        v, u = np.uint64(y + dy), np.uint64(x + dx)
                        if (dy != 0 or dx != 0) and v < np.uint64(height) and u < np.uint64(width):
                            gradient = (heights[v, u] - own) * (_INVERSE_DIAGONAL if dy and dx else np.float32(1))
                            is_better = gradient >= best if (dy, dx) < (0, 0) else gradient > best
                            if is_better & (groups[v, u] == group):
                                pointer, best = -1 - ((y + dy) * width + x + dx), gradient
            basins[y, x] = pointer


@kernel
def number_basins(basins: np.ndarray, count: np.ndarray) -> None:
    """Replace the flat pointers of `find_ascents` by the number of the peak that they lead to, from 1."""
    count[0] = 0
    for index in range(len(basins)):
        if basins[index] > 0:
            count[0] += 1
            basins[index] = count[0]
    for index in range(len(basins)):
        end, position = index, index
        while basins[end] < 0:
            end = -1 - basins[end]
        while position != end:
            following = -1 - basins[position]
            basins[position] = basins[end]
            position = following


@kernel
def measure_basins(
    basins: np.ndarray,
    heights: np.ndarray,
    groups: np.ndarray,
    peaks: np.ndarray,
    areas: np.ndarray,
    owners: np.ndarray,
) -> None:
    """Accumulate the maximum height, the pixel count and the group of each basin of a flat slice, by number - 1."""
    for index in range(len(basins)):
        if basins[index]:
            basin = basins[index] - 1
            peaks[basin] = max(peaks[basin], heights[index])
            areas[basin] += 1
            owners[basin] = groups[index]


@kernel
def find_saddles(
    first: tuple[np.ndarray, np.ndarray],
    second: tuple[np.ndarray, np.ndarray],
    shift: tuple[int, int, bool],
    recent: np.ndarray,
    pairs: np.ndarray,
    saddles: np.ndarray,
    count: np.ndarray,
) -> None:
    """List the basins of `first` and `second`, each (basins, heights), that are adjacent at (dy, dx, is_same_slice).

    A saddle is the maximum over their contact of the lower height. The hash table `recent`, a power of two of -1,
    removes most duplicates. `count` may exceed the capacity of `pairs`, which is then incomplete.
    """
    (height, width), (dy, dx, is_same_slice), pair_count = first[0].shape, shift, 0
    left, right = max(0, -dx), width - max(0, dx)
    for y in range(height - dy):
        basins, heights = first[0][y, left:right], first[1][y, left:right]
        other_basins, other_heights = second[0][y + dy, left + dx :], second[1][y + dy, left + dx :]
        for x in range(len(basins)):
            a, b = basins[x], other_basins[x]
            if (a == 0) | (b == 0) | (is_same_slice & (a == b)):
                continue
            saddle, slot = min(heights[x], other_heights[x]), (a * 40503 + b) & (len(recent) - 1)
            entry = recent[slot]
            if entry >= 0 and pairs[entry, 0] == a and pairs[entry, 1] == b:
                saddles[entry] = max(saddles[entry], saddle)
                continue
            if pair_count < len(pairs):
                pairs[pair_count, 0], pairs[pair_count, 1], saddles[pair_count] = a, b, saddle
                recent[slot] = pair_count
            pair_count += 1
    count[0] = pair_count


@inline_kernel
def _find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def merge_shallow_basins(
    pairs: np.ndarray, saddles: np.ndarray, peaks: np.ndarray, ratio: float, min_prominence: float, parents: np.ndarray
) -> None:
    """Join the trees of `pairs`, by descending saddle, unless the lower peak is distinct; then flatten `parents`.

    A peak is distinct if it is positive, and the saddle is below `ratio` of it and `min_prominence` below it.
    """
    for edge in range(len(pairs)):
        low, high = _find_root(parents, pairs[edge, 0]), _find_root(parents, pairs[edge, 1])
        if (peaks[low], high) > (peaks[high], low):
            low, high = high, low
        peak, saddle = peaks[low], saddles[edge]
        if peak <= 0 or saddle >= ratio * peak or peak - saddle < min_prominence:
            parents[low] = high
    for node in range(len(parents)):
        parents[node] = _find_root(parents, node)
