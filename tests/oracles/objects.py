"""Plain versions of the kernels that separate objects, and synthetic objects."""

from itertools import product

import numpy as np


def compute_distances(keys, spacing):
    """Return each voxel's distance to the nearest surface point: the centre of a border pixel, or a face along z."""
    z, y, x = np.indices(keys.shape)
    padded = np.pad(keys, 1, "edge")
    is_border = np.zeros(keys.shape, bool)
    for dy, dx in (0, 1), (2, 1), (1, 0), (1, 2):
        is_border |= padded[1:-1, dy : dy + keys.shape[1], dx : dx + keys.shape[2]] != keys
    along_z = np.full(keys.shape, 255.0)
    for first, second in product(range(len(keys)), repeat=2):
        distance = max((abs(first - second) - 0.5) * spacing[0] - 0.5, 0)
        along_z[first] = np.where(keys[first] != keys[second], np.minimum(along_z[first], distance), along_z[first])
    seeds = np.where(is_border, 0, along_z**2)
    distances = np.zeros(keys.shape)
    for index in np.ndindex(keys.shape):
        in_plane = ((y[0] - index[1]) * spacing[1]) ** 2 + ((x[0] - index[2]) * spacing[2]) ** 2
        distances[index] = np.sqrt((seeds[z[index]] + in_plane).min()) + 0.5
    return distances


def count_distinct_peaks(heights, ratio, min_prominence):
    """Flood the voxels with a positive height from the top, and count the peaks that are never merged."""
    shifts = [(0, dy, dx) for dy, dx in product((-1, 0, 1), repeat=2) if dy or dx] + [(1, 0, 0), (-1, 0, 0)]
    peak_by_voxel = {}

    def find_peak(voxel):
        while peak_by_voxel[voxel] != voxel:
            voxel = peak_by_voxel[voxel]
        return voxel

    for voxel in sorted(map(tuple, np.argwhere(heights > 0)), key=lambda voxel: -heights[voxel]):
        neighbours = [tuple(np.add(voxel, shift)) for shift in shifts]
        peaks = sorted({find_peak(n) for n in neighbours if n in peak_by_voxel}, key=lambda peak: -heights[peak])
        peak_by_voxel[voxel] = peaks[0] if peaks else voxel
        for peak in peaks[1:]:
            if heights[voxel] >= ratio * heights[peak] or heights[peak] - heights[voxel] < min_prominence:
                peak_by_voxel[peak] = peaks[0]
    return len({find_peak(voxel) for voxel in peak_by_voxel})


def draw_balls(shape, centers, radius, slice_step=1.0):
    """Return the ids of balls, which meet at the plane halfway between their (z, y, x) `centers`."""
    coordinates = np.indices(shape)
    scale = np.reshape([slice_step, 1, 1], (3, 1, 1, 1))
    distances = [np.linalg.norm((coordinates - np.reshape(c, (3, 1, 1, 1))) * scale, axis=0) for c in centers]
    return np.where(np.min(distances, axis=0) <= radius, np.argmin(distances, axis=0) + 1, 0).astype(np.uint8)
