"""Convert between 2D masks and closed polygons, whose vertices are continuous (row, column) indices."""

from collections.abc import Sequence

import numpy as np

_SNAP_TOLERANCE = 0.02  # pixels; a vertex this close to a row or column of centres was rounded off it


def trace_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return one polygon per connected component of `mask`, along the edges of its pixels.

    Each hole is joined to its polygon by a channel of zero width (DICOM's keyhole technique), so the polygons
    fill exactly the mask whether a reader combines them by union or by exclusive or.
    """
    from contourpy import FillType, contour_generator

    rows, columns = (np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0))
    if not len(rows):
        return []
    padded = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    origin, polygons = np.array([rows[0], columns[0]]) - 0.5, []
    for points, offsets in zip(*contour_generator(z=padded, fill_type=FillType.OuterOffset).filled(0.5, 2)):
        # Each step of marching squares lies in one cell, whose centre is a pixel corner.
        rings = [((ring[1:] + ring[:-1]) // 2)[:, ::-1] for ring in np.split(np.asarray(points), offsets[1:-1])]
        polygons.append(_remove_collinear_vertices(_join_holes(*rings)) + origin)
    return polygons


def fill_polygons(polygons: Sequence[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """Return the mask of the pixel centres inside an odd number of `polygons`.

    An edge between two pixel centres is inside too: some programs trace the centres of a mask's outermost pixels.
    """
    starts = np.concatenate(polygons)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    starts, ends = (np.where(np.abs(v - np.rint(v)) <= _SNAP_TOLERANCE, np.rint(v), v) for v in (starts, ends))
    is_upward = (starts[:, 0] > ends[:, 0])[:, None]  # both sides of a channel must round alike
    tops, bottoms = np.where(is_upward, ends, starts), np.where(is_upward, starts, ends)
    steps = bottoms - tops

    edges, rows = _expand_ranges(*(np.ceil(v[:, 0]).clip(0, shape[0]).astype(int) for v in (tops, bottoms)))
    crossings = tops[edges, 1] + (rows - tops[edges, 0]) * steps[edges, 1] / steps[edges, 0]
    toggles = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(toggles, (rows, np.ceil(crossings).clip(0, shape[1]).astype(int)), True)
    mask = np.logical_xor.accumulate(toggles[:, :-1], axis=1)

    is_on_centers = ((tops % 1 == 0) & (steps % 1 == 0) & (np.abs(steps) <= 2 * max(shape))).all(axis=1)
    tops, steps = tops[is_on_centers].astype(int), steps[is_on_centers].astype(int)
    counts = np.gcd(*steps.T).clip(1)
    edges, positions = _expand_ranges(np.zeros_like(counts), counts + 1)
    centers = tops[edges] + steps[edges] // counts[edges, None] * positions[:, None]
    mask[*centers[((centers >= 0) & (centers < shape)).all(axis=1)].T] = True
    return mask


def _expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the range, and the integer, for every integer in each `range(start, stop)`."""
    counts = stops - starts
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) + (stops - counts.cumsum())[indices]


def _join_holes(polygon: np.ndarray, *holes: np.ndarray) -> np.ndarray:
    """Join each hole's top vertex to the nearest vertex above it. Every pixel corner on a ring is a vertex."""
    for hole in sorted(holes, key=lambda ring: ring[:, 0].min()):
        hole = np.roll(hole, -hole[:, 0].argmin(), axis=0)
        (above,) = np.nonzero((polygon[:, 1] == hole[0, 1]) & (polygon[:, 0] <= hole[0, 0]))
        index = above[polygon[above, 0].argmax()]
        polygon = np.concatenate([polygon[: index + 1], hole, hole[:1], polygon[index:]])
    return polygon


def _remove_collinear_vertices(polygon: np.ndarray) -> np.ndarray:
    polygon = polygon[(polygon != np.roll(polygon, 1, axis=0)).any(axis=1)]
    directions = np.sign(polygon - np.roll(polygon, 1, axis=0))
    return polygon[(directions != np.roll(directions, -1, axis=0)).any(axis=1)]
