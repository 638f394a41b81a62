"""Views of an image and its labels in three planes, oriented as a radiologist reads them."""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np
from PIL import Image as Pillow

from fusion_engine.core.bounding_box import find_label_bounds
from fusion_engine.core.geometry import Grid, format_direction
from fusion_engine.core.images import Image, LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.orientation import Reordering
from fusion_engine.reporting.overlays import (
    compute_tile_shape,
    draw_contours,
    find_display_range,
    find_zoom_window,
    render_tile,
)

_DISPLAY_DIRECTIONS = np.array([[0, 0, -1], [0, 1, 0], [1, 0, 0]])  # inferior, posterior and left, in LPS
_ANATOMICAL_NAMES, _ARRAY_NAMES = ("Axial", "Coronal", "Sagittal"), ("XY", "XZ", "YZ")
_MAX_SAMPLES_PER_AXIS = 96  # choosing a slice needs only a coarse count of each label


class PlaneView(NamedTuple):
    """One slice with label contours."""

    pixels: Pillow.Image
    caption: str
    letters: tuple[str, ...]  # the anatomical directions of the top, right, bottom and left edge; () if unknown


def render_planes(
    channels: Sequence[Image], labels: LabelMap, legend: LabelLegend, slice_count: int, tile_size: int
) -> list[PlaneView]:
    """Render `slice_count` slices of the acquired plane, and one of each other plane. A 2D image gives one view.

    `channels` is one grey image, or red, green and blue. The longer side of a view has `tile_size` pixels.
    """
    grid, is_anatomical = labels.grid, channels[0].header.has_world_coordinates
    order = _find_display_order(grid) if is_anatomical else Reordering.from_axes(grid, (0, 1, 2), ())
    indices, volumes = order.reorder_view(labels.indices), [order.reorder_view(image.voxels) for image in channels]
    spacing, bounds = np.array(order.grid.spacing), find_label_bounds(indices)
    box = tuple(slice(first, last + 1) for first, last in bounds) if indices.any() else (slice(None),) * 3
    is_zoomed = is_anatomical and indices.any()  # a field of cells is shown whole
    display_range = find_display_range([volume[box if is_zoomed else ...] for volume in volumes])
    colors = np.array([legend.get_color(value) for value in labels.values.tolist()], np.uint8)
    main_axis = order.order.index(grid.slice_axis or 0)
    views = []
    for axis in [main_axis] if 1 in grid.shape else dict.fromkeys([main_axis, 0, 1, 2]):
        plane_axes = [other for other in range(3) if other != axis]
        window = find_zoom_window(bounds[plane_axes], spacing[plane_axes]) if is_zoomed else (slice(None),) * 2
        name, letters = _describe_plane(order.grid, axis) if is_anatomical else (_ARRAY_NAMES[axis], ())
        for index in _select_slices(indices[box], axis, slice_count if axis == main_axis else 1):
            index += box[axis].start or 0
            plane = np.moveaxis(indices, axis, 0)[index][window]
            intensities = np.dstack([np.moveaxis(volume, axis, 0)[index][window] for volume in volumes])
            tile = render_tile(
                intensities, display_range, compute_tile_shape(plane.shape, spacing[plane_axes], tile_size)
            )
            depth = indices.shape[axis]
            number = depth - index if axis in order.flipped else index + 1  # as viewers count the file's slices
            caption = f"{name}, {number} of {depth}" if depth > 1 else name * is_anatomical
            views.append(PlaneView(draw_contours(tile, plane, colors), caption, letters))
    return views


def _find_display_order(grid: Grid) -> Reordering:
    """Return the reordering to the axes closest to inferior, posterior and left."""
    cosines = _DISPLAY_DIRECTIONS @ (grid.affine[:3, :3] / grid.spacing)
    order = max(permutations(range(3)), key=lambda order: np.abs(cosines[:, order].diagonal()).prod())
    return Reordering.from_axes(grid, order, tuple(new for new, old in enumerate(order) if cosines[new, old] < 0))


def _describe_plane(grid: Grid, axis: int) -> tuple[str, tuple[str, ...]]:
    """Return the name and the edge letters of the slices along `axis` of a `grid` in display order."""
    directions = (grid.affine[:3, :3] / grid.spacing).T
    down, right = np.delete(directions, axis, axis=0)
    is_oblique = len(format_direction(np.cross(down, right))) > 1
    name = f"Oblique {_ANATOMICAL_NAMES[axis].lower()}" if is_oblique else _ANATOMICAL_NAMES[axis]
    return name, tuple(map(format_direction, (-down, right, down, -right)))


def _select_slices(indices: np.ndarray, axis: int, count: int) -> list[int]:
    """Return the slice along `axis` that shows the labels best or, if `count` is more, slices spread over them."""
    stack = np.moveaxis(indices, axis, 0)
    row_step, column_step = (1 + side // _MAX_SAMPLES_PER_AXIS for side in stack.shape[1:])
    label_count = int(stack.max()) + 1
    areas = np.array([np.bincount(plane[::row_step, ::column_step].ravel(), None, label_count)[1:] for plane in stack])
    scores = np.sqrt(areas / areas.max(axis=0, initial=1)).sum(axis=1)  # a small label counts as much as a large one
    if count == 1 and scores.any():
        return [int(scores.argmax())]
    totals = np.cumsum(scores if scores.any() else np.ones(len(stack)))
    return np.unique(np.searchsorted(totals, totals[-1] * (np.arange(count) + 0.5) / count)).tolist()
