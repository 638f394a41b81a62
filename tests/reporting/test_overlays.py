import numpy as np

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap
from fusion_engine.core.label_legend import get_default_color
from fusion_engine.reporting.overlays import render_overlay


def make_inputs(labels, spacing):
    grid = Grid.from_spacing(labels.shape, spacing)
    voxels = np.random.default_rng(0).random(labels.shape, np.float32)
    return Image(voxels, grid), LabelMap.from_values(labels, grid)


def test_overlay_colors_only_label_boundary():
    labels = np.zeros((1, 20, 20), int)
    labels[0, 5:10, 5:12] = 2035
    pixels = np.asarray(render_overlay(*make_inputs(labels, (1, 1, 1)), tile_size=20, zoom=False))
    expected = labels[0] > 0
    expected[6:9, 6:11] = False
    assert np.array_equal((pixels == get_default_color(2035)).all(axis=2), expected)


def test_tiles_show_labelled_slices_with_physical_aspect_ratio():
    labels = np.zeros((20, 20, 6), int)
    labels[5:10, 5:10, 2:4] = 1
    overlay = render_overlay(*make_inputs(labels, (1, 2, 10)), tile_size=100, zoom=False)
    assert overlay.size == (202, 50)


def test_overlay_without_labels_shows_entire_image():
    overlay = render_overlay(*make_inputs(np.zeros((9, 8, 8), int), (1, 1, 1)), slices=3, tile_size=10)
    assert overlay.size == (34, 10)
