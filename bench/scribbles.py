"""Simulate scribble annotations from dense labels, identically for every classifier."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.ndimage import binary_erosion, distance_transform_edt

from fusion_engine.io.manifest import Row
from fusion_engine.io.reading import read_labels
from fusion_engine.io.writing import write_image

UNLABELED = 255
LABELED_FRACTION = 0.01

_ALONG, _ACROSS = np.meshgrid(np.arange(-20, 20, 0.5), [0, 1])  # a stroke of 40 × 2 pixels


def draw_scribbles(labels: np.ndarray, inside: bool, rng: np.random.Generator) -> np.ndarray:
    """Keep `labels` under random straight strokes, and set all other pixels to UNLABELED.

    With `inside`, strokes cycle through the labels and stay inside each label's eroded region.
    """
    regions = [np.ones(labels.shape, bool)]
    if inside:
        regions = [binary_erosion(labels == value, np.ones((1, 3, 3))) for value in np.unique(labels)]
    candidates = [np.flatnonzero(region) for region in regions]
    result, labeled_count = np.full(labels.shape, UNLABELED, np.uint8), 0
    while labeled_count < LABELED_FRACTION * labels.size:
        for region, region_indices in zip(regions, candidates):
            z, y, x = np.unravel_index(rng.choice(region_indices), labels.shape)
            points = x + 1j * y + (_ALONG + 1j * _ACROSS) * np.exp(2j * np.pi * rng.random())
            coordinates = (z, np.rint(points.imag).astype(int), np.rint(points.real).astype(int))
            stroke = np.unique(np.ravel_multi_index(coordinates, labels.shape, mode="clip"))
            stroke = stroke[region.flat[stroke] & (result.flat[stroke] == UNLABELED)]
            result.flat[stroke] = labels.flat[stroke]
            labeled_count += len(stroke)
    return result


def draw_short_strokes(labels: np.ndarray, count: int, margin: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` strokes of up to 24 × 3 pixels per value of the 2D `labels`, `margin` pixels from its edges.

    A thin label gets a smaller margin, which leaves 40% of its area.
    """
    along, across = np.meshgrid(np.arange(-12, 12, 0.5), [-1, 0, 1])
    result = np.full(labels.shape, UNLABELED, np.uint8)
    for value in np.unique(labels):
        distances = distance_transform_edt(labels == value)
        region = distances >= min(margin, np.quantile(distances[distances > 0], 0.6))
        for y, x in rng.choice(np.argwhere(region), count):
            points = x + 1j * y + (along + 1j * across) * np.exp(2j * np.pi * rng.random())
            coordinates = np.rint([points.imag, points.real]).astype(int)
            stroke = np.ravel_multi_index(tuple(coordinates), labels.shape, mode="clip")
            result.flat[stroke[region.flat[stroke]]] = value
    return result


def write_scribbles(rows: list[Row], inside: bool, directory: Path) -> list[Row]:
    """Write scribbles for `rows` into `directory`, and return the rows with those files as their labels."""
    rng, results = np.random.default_rng(0), []
    directory.mkdir(parents=True, exist_ok=True)
    for row in rows:
        truth, path = read_labels(row.labels), directory / row.labels.name
        write_image(path, draw_scribbles(truth.to_values(), inside, rng), truth)
        results.append(replace(row, labels=path))
    return results
