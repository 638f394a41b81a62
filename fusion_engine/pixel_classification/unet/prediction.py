"""Apply a network to an image of any size, in blocks that are padded by its receptive field."""

import operator
from collections.abc import Iterator
from functools import partial, reduce
from itertools import product, starmap
from math import prod

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.buffer import Shape, split_evenly
from fusion_engine.boosting.maps.features import downsample_blocks
from fusion_engine.boosting.prediction.blocks import Span, Tile, scale_slice
from fusion_engine.boosting.prediction.passes import ReadSlices
from fusion_engine.boosting.prediction.slab import Slab
from fusion_engine.network.loss import compute_softmax
from fusion_engine.pixel_classification.unet.inputs import estimate_stack_scale, normalize_intensities
from fusion_engine.pixel_classification.unet.model import VIEWS, NetworkModel
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import track_progress

# The largest block without its halo, in working pixels, by `slicewise`. Trades the halo's overhead against memory.
_MAX_BLOCK = {True: (32, 1024, 1024), False: (64, 160, 160)}
_ACTIVATION_BYTES = 1_000_000_000  # memory for the activations of all blocks in progress
_WINDOW_BYTES = 400_000_000  # memory for the slices that are read at once, and their results
_LIVE_ACTIVATIONS = 4  # arrays of the finest level's size that exist at once


def predict_slabs(
    model: NetworkModel, read: ReadSlices, shape: Shape, probabilities: bool, reverse: bool = False
) -> Iterator[Slab]:
    """Yield the result for an image of `shape` (z, y, x), whose slices `read(start, stop)` returns.

    `reverse` yields the last slab first.
    """
    model.check_example(read(0, 1))
    scale = estimate_stack_scale(read, shape[0]) if model.settings.normalise else model.scale
    slabs, tiles = _plan_blocks(model, shape, probabilities)
    with track_progress("Labelling", len(slabs)) as advance:
        for slab in slabs[:: -1 if reverse else 1]:
            yield _predict_slab(model, read(slab.outer.start, slab.outer.stop), scale, slab, tiles, probabilities)
            advance()


def compute_features(model: NetworkModel, example: Example, level_count: int = 2) -> np.ndarray:
    """Return the (feature, y, x) encoder activations of the middle slice, after `level_count` levels."""
    settings, depth = model.settings, example.channels.shape[1]
    scale = estimate_stack_scale(example.crop_slices, depth) if settings.normalise else model.scale
    cell_side = 2**level_count
    offsets = settings.slice_offsets if settings.slicewise else range(-3 * cell_side, 3 * cell_side)
    slices = example.channels[:, np.clip(np.add(offsets, depth // 2), 0, depth - 1)]
    images = normalize_intensities(downsample_blocks(slices, settings.step), scale)
    inputs = _pad_inputs(model, images.reshape(-1, 1, *images.shape[2:]) if settings.slicewise else images)
    features = model.network.compute_features(inputs, level_count)[0]
    rows, columns = (-(-size // cell_side) for size in images.shape[2:])
    return features[:, 0 if settings.slicewise else 3, :rows, :columns]


def _plan_blocks(model: NetworkModel, shape: Shape, probabilities: bool) -> tuple[list[Span], list[Tile]]:
    """Return the slabs, and the tiles of each. Blocks start on the coarsest level's grid, as the image does."""
    settings, alignment = model.settings, model.network.layout.alignment
    halo = model.receptive_radius + np.subtract(alignment, 1) + (0, 1, 1)  # 1 for the interpolation
    slice_bytes = prod(shape[1:]) * (1 + 4 * (model.channel_count + probabilities * len(model.values)))
    max_depth, *max_sides = _MAX_BLOCK[settings.slicewise]
    depth = int(np.clip(_WINDOW_BYTES // slice_bytes - 2 * halo[0], max(1, halo[0]), max_depth))
    working_shape = shape[0], *(-(-size // settings.step) for size in shape[1:])

    def split_axis(size: int, max_length: int, radius: int, grid: int) -> list[Span]:
        cores = split_evenly(size, size if size <= max_length + 2 * radius else max_length)
        return [Span.from_core(core, radius, size, grid) for core in cores]

    slabs, *sides = map(split_axis, working_shape, (depth, *max_sides), halo.tolist(), alignment)
    return slabs, list(product(*sides))


def _predict_slab(
    model: NetworkModel, window: Example, scale: np.ndarray, slab: Span, tiles: list[Tile], probabilities: bool
) -> Slab:
    """Predict the core of `slab`, given the `window` of its outer slices."""
    settings, part = model.settings, window.crop_slices(slab.inner.start, slab.inner.stop)
    shape = part.channels.shape[1:]
    result = Slab.allocate(shape, model.values, settings.step, probabilities)

    def load_tile(tile: Tile, slices: slice | np.ndarray) -> np.ndarray:
        rows, columns = (scale_slice(span.outer, settings.step) for span in tile)
        return normalize_intensities(downsample_blocks(window.channels[:, slices, rows, columns], settings.step), scale)

    def predict_volume(tile: Tile) -> None:
        result.fill_tile(tile, _apply_network(model, load_tile(tile, slice(None)))[:, slab.inner], settings.step)

    def predict_slice(tile: Tile, z: int) -> None:
        indices = np.clip(np.add(settings.slice_offsets, slab.inner.start + z), 0, window.channels.shape[1] - 1)
        images = load_tile(tile, indices)
        coarse = _apply_network(model, images.reshape(-1, 1, *images.shape[2:]))
        result.map_arrays(lambda array: array[..., z : z + 1, :, :]).fill_tile(tile, coarse, settings.step)

    if settings.slicewise:
        jobs = [partial(predict_slice, tile, z) for z in range(shape[0]) for tile in tiles]
    else:
        jobs = [partial(predict_volume, tile) for tile in tiles]
    area = max(prod(span.outer.stop - span.outer.start for span in tile) for tile in tiles)
    block_bytes = _estimate_bytes(model, area * (1 if settings.slicewise else window.channels.shape[1]))
    map_parallel(lambda job: job(), jobs, max(1, _ACTIVATION_BYTES // block_bytes))
    return result.apply_mask(part, model.values)


def _estimate_bytes(model: NetworkModel, pixel_count: int) -> int:
    """Estimate the peak memory of the network on a block of `pixel_count` working pixels."""
    layout, input_count = model.network.layout, model.channel_count * len(model.settings.slice_offsets)
    floats_per_pixel = _LIVE_ACTIVATIONS * layout.widths[0] // prod(layout.block) + 3 * (
        input_count + len(model.values)
    )
    return 4 * floats_per_pixel * pixel_count


def _pad_inputs(model: NetworkModel, images: np.ndarray) -> np.ndarray:
    """Return (channel, z, y, x) `images` as a batch of one, mirrored at its far edges to a valid input shape."""
    padding = np.negative(images.shape[1:]) % model.network.layout.alignment
    return (np.pad(images, [(0, 0), *((0, size) for size in padding)], "symmetric") if padding.any() else images)[None]


def _apply_network(model: NetworkModel, images: np.ndarray) -> np.ndarray:
    """Map (channel, z, y, x) `images` to (label, z, y, x) probabilities."""
    inputs, views = _pad_inputs(model, images), VIEWS[: model.settings.view_count]

    def predict_view(axes: tuple[int, ...], is_transposed: bool) -> np.ndarray:
        last_axis = -1 if is_transposed else -2
        logits = model.network.compute_logits(np.flip(inputs, axes).swapaxes(-2, last_axis))
        return np.flip(compute_softmax(logits).swapaxes(-2, last_axis), axes)

    _, depth, height, width = images.shape
    total = reduce(operator.iadd, starmap(predict_view, views))
    return np.asarray(total[0, :, :depth, :height, :width] / len(views))
