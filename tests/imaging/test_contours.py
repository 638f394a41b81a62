"""Masks to polygons and back, against matplotlib's point-in-polygon test."""

import numpy as np
import pytest
from matplotlib.path import Path

from fusion_engine.imaging.contours import fill_polygons, trace_polygons

SHAPE = (17, 23)


def fill_oracle(polygon):
    return Path(polygon).contains_points(np.argwhere(np.ones(SHAPE))).reshape(SHAPE)


@pytest.mark.parametrize("density", [0.2, 0.5, 0.7, 0.9, 1])
def test_traced_polygons_cover_each_pixel_of_mask_once(density):
    for mask in np.random.default_rng(0).random((10, *SHAPE)) < density:
        polygons = trace_polygons(mask)
        assert np.array_equal(sum(map(fill_oracle, polygons)), mask)
        assert np.array_equal(fill_polygons(polygons, SHAPE), mask)


def test_fill_polygons_matches_oracle_beyond_image():
    vertices = np.random.default_rng(1).integers(-10, 30, (20, 2, 7, 2))
    for polygons in vertices + np.random.default_rng(2).uniform(0.1, 0.9, vertices.shape):
        assert np.array_equal(fill_polygons(polygons, SHAPE), fill_oracle(polygons[0]) ^ fill_oracle(polygons[1]))


def test_polygon_through_pixel_centers_includes_them():
    triangle = np.array([[2, 2], [2, 8], [8, 2]]) + np.array([[0.003], [-0.003], [0]])
    rows, columns = np.indices(SHAPE)
    assert np.array_equal(fill_polygons([triangle], SHAPE), (rows >= 2) & (columns >= 2) & (rows + columns <= 10))
