"""Label contours drawn over slices of an image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image as Pillow

from fusion_engine.core.bounding_box import find_label_bounds
from fusion_engine.core.images import Image, LabelMap
from fusion_engine.io.atomic import write_atomically

_GAP = 2  # pixels between tiles
_MARGIN = 0.3  # of the labels' extent, on each side
_MIN_RADIUS = 16  # pixels; limits the zoom on small labels
_DISPLAY_PERCENTILES, _DISPLAY_SAMPLES = (0.5, 99.5), 100_000  # the grey window ignores outliers


def render_overlay(
    image: Image,
    labels: LabelMap | Sequence[LabelMap],
    slices: int | Sequence[int] = 5,
    tile_size: int = 256,
    zoom: bool = True,
) -> Pillow.Image:
    """Render a mosaic of slices with label contours: one row per label map, all on the grid of `image`.

    `slices` lists slice indices, or gives the number to spread over the labelled slices. `tile_size` is the longer
    side of a tile in pixels. `zoom` crops to the labels and a margin.
    """
    label_maps = [labels] if isinstance(labels, LabelMap) else list(labels)
    axis = image.grid.slice_axis or 0
    voxels = np.moveaxis(image.voxels, axis, 0)
    stacks = [np.moveaxis(label_map.indices, axis, 0) for label_map in label_maps]
    if isinstance(slices, int):
        slices = _select_slices(np.any([stack.any(axis=(1, 2)) for stack in stacks], axis=0), slices)
    foreground = np.any([stack[index] for stack in stacks for index in slices], axis=0)
    spacing = np.delete(image.grid.spacing, axis)
    is_zoomed = zoom and foreground.any()
    window = find_zoom_window(find_label_bounds(foreground), spacing) if is_zoomed else (slice(None), slice(None))
    height, width = shape = compute_tile_shape(foreground[window].shape, spacing, tile_size)

    planes = [voxels[index][window] for index in slices]
    display_range = find_display_range(planes)
    tiles = [render_tile(plane[..., None], display_range, shape) for plane in planes]
    size = (len(tiles) * (width + _GAP) - _GAP, len(label_maps) * (height + _GAP) - _GAP)
    mosaic = Pillow.new("RGB", size)
    for row, (label_map, stack) in enumerate(zip(label_maps, stacks)):
        colors = np.array([label_map.legend.get_color(value) for value in label_map.values.tolist()], np.uint8)
        for column, (index, tile) in enumerate(zip(slices, tiles)):
            corner = (column * (width + _GAP), row * (height + _GAP))
            mosaic.paste(draw_contours(tile, stack[index][window], colors), corner)
    return mosaic


def save_png(path: Path, image: Pillow.Image) -> None:
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, "png")


def _select_slices(has_labels: np.ndarray, count: int) -> list[int]:
    """Return up to `count` indices spread evenly over the slices with labels; over all slices if none has any."""
    candidates = np.flatnonzero(has_labels) if has_labels.any() else np.arange(len(has_labels))
    groups = np.array_split(candidates, min(count, len(candidates)))
    return [int(group[len(group) // 2]) for group in groups]


def find_zoom_window(bounds: np.ndarray, spacing: np.ndarray) -> tuple[slice, ...]:
    """Return a window around the labels' (axis, 2) `bounds` that is square in millimetres, clipped to the image."""
    side = ((np.ptp(bounds, axis=1) + 1) * spacing).max()
    radii = np.maximum((0.5 + _MARGIN) * side / spacing, _MIN_RADIUS)
    return tuple(
        slice(max(0, round(center - radius)), round(center + radius) + 1)
        for center, radius in zip(bounds.mean(axis=1), radii)
    )


def compute_tile_shape(shape: tuple[int, ...], spacing: np.ndarray, tile_size: int) -> tuple[int, int]:
    """Return the height and width in pixels of a plane of `shape`, whose longer side gets `tile_size`."""
    extent = spacing * shape
    height, width = np.maximum(1, np.rint(extent * tile_size / extent.max())).astype(int).tolist()
    return height, width


def find_display_range(arrays: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the intensities that are shown as black and white in all `arrays`."""
    step = 1 + sum(array.size for array in arrays) // _DISPLAY_SAMPLES
    low, high = np.percentile(np.concatenate([array.flat[::step] for array in arrays]), _DISPLAY_PERCENTILES)
    return low, high


def render_tile(plane: np.ndarray, display_range: tuple[float, float], shape: tuple[int, int]) -> Pillow.Image:
    """Convert (y, x, channel) intensities, grey or RGB, to an 8-bit tile of `shape`."""
    low, high = display_range
    pixels = np.clip((plane - low) * (255 / ((high - low) or 1)), 0, 255).astype(np.uint8)
    return Pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).resize(
        shape[::-1], Pillow.Resampling.BICUBIC
    )


def draw_contours(tile: Pillow.Image, labels: np.ndarray, colors: np.ndarray) -> Pillow.Image:
    """Return `tile` in RGB, with the boundary pixels of each label index in its colour."""
    resized = Pillow.fromarray(labels.astype(np.int32)).resize(tile.size, Pillow.Resampling.NEAREST)
    padded = np.pad(np.asarray(resized), 1, mode="edge")
    inner = padded[1:-1, 1:-1]
    neighbors = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    edge = (inner > 0) & np.any([inner != neighbor for neighbor in neighbors], axis=0)
    pixels = np.array(tile.convert("RGB"))
    pixels[edge] = colors[inner[edge]]
    return Pillow.fromarray(pixels)
