from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from fusion_engine.core.geometry import Grid
from fusion_engine.core.images import Image, LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.orientation import Reordering
from fusion_engine.core.volume import Header
from fusion_engine.reporting.planes import render_planes

LEGEND = LabelLegend(colors={1: (255, 0, 0), 2: (0, 255, 0)})


def make_inputs(shape=(12, 14, 16)):
    """Return a block of label 1, with label 2 in its superior, posterior and left corner."""
    labels = np.ones(shape, np.uint8)
    labels[-5:, -5:, -5:] = 2
    grid = Grid.from_spacing(shape, (3, 1, 1))
    return Image(np.random.default_rng(0).random(shape, np.float32), grid), LabelMap.from_values(labels, grid)


def render_views(image, labels):
    return render_planes([image], labels, LEGEND, 1, 64)


def test_letters_mark_the_sides_that_the_views_show():
    views = render_views(*make_inputs())
    assert [view.caption.split(",")[0] for view in views] == ["Axial", "Coronal", "Sagittal"]
    assert ["".join(view.letters) for view in views] == ["ALPR", "SLIR", "SPIA"]
    for view in views:
        is_corner = (np.asarray(view.pixels) == (0, 255, 0)).all(axis=2)
        row, column = np.argwhere(is_corner).mean(axis=0) / is_corner.shape
        top, right, bottom, left = view.letters
        assert {top if row < 0.5 else bottom, left if column < 0.5 else right} < set("SPL")


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_views_do_not_depend_on_the_storage_order(order):
    image, labels = make_inputs()
    reordering = Reordering.from_axes(image.grid, order, (0, 2))
    views = render_views(reordering.reorder_image(image), reordering.reorder_labels(labels))
    for view, expected in zip(views, render_views(image, labels), strict=True):
        assert (view.letters, view.pixels.tobytes()) == (expected.letters, expected.pixels.tobytes())


def test_oblique_planes_get_two_letters():
    image, labels = make_inputs()
    affine = image.grid.affine.copy()
    affine[:3, :3] = Rotation.from_euler("x", 30, degrees=True).as_matrix() @ affine[:3, :3]
    grid = Grid(image.grid.shape, affine)
    axial, _, sagittal = render_views(replace(image, grid=grid), replace(labels, grid=grid))
    assert (axial.caption.split(",")[0], axial.letters) == ("Oblique axial", ("AI", "L", "PS", "R"))
    assert sagittal.caption.startswith("Sagittal")


def test_image_without_orientation_is_shown_in_colour_without_letters():
    image, labels = make_inputs((1, 20, 30))
    image = replace(image, header=Header("YX", has_world_coordinates=False))
    channels = [replace(image, voxels=np.full_like(image.voxels, value)) for value in (0, 0, 9)]
    [view] = render_planes(channels, labels, LEGEND, 3, 60)
    assert (view.letters, view.pixels.size, view.pixels.getpixel((5, 5))) == ((), (60, 40), (0, 0, 255))
