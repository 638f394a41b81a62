"""3×3 and 3×3×3 convolutions and their weight gradients, by Winograd's method within each slice.

Activations are float32 (item, z, y, x, channel) with a zero border one pixel wide; a single slice has no border
along z. Input channels come in multiples of `INPUT_STEP`, and output channels in multiples of `PANEL_WIDTH`.
Weights are (row, 3, input, output), with 3 rows for a slice and 9 for a volume.

Tiles are numbered with z varying fastest, and each column of tiles starts with its zero border. The three slices
that a volume's tile reads are then consecutive, so the taps along z only lengthen the matrix product.
"""

from typing import Any

import numpy as np

from fusion_engine.kernels._jit import inline_kernel, kernel
from fusion_engine.kernels._simd import LANES, load, splat, store
from fusion_engine.kernels.network import winograd
from fusion_engine.kernels.network.layers import clear_border
from fusion_engine.kernels.network.winograd import POINT_COUNT, TILE_SIDE

INPUT_STEP = LANES
PANEL_WIDTH = 2 * LANES  # output channels per product: two registers
REGISTER_ROWS = 6  # rows of sums that stay in registers; `_multiply_panel` is unrolled for it
BLOCK_TILES = 36  # tiles transformed at a time: more reuse each weight more often, but leave the L2 cache

# The float32 buffers of one layer, whose contents on entry do not matter:
# - scratch: at least `POINT_COUNT` vectors, for the transforms
# - inputs: per point, at least (`BLOCK_TILES` + 2, input channel)
# - outputs: per point, at least (`BLOCK_TILES`, `PANEL_WIDTH`)
# - filters: (panel, point, tap, `PANEL_WIDTH`), with taps in multiples of `REGISTER_ROWS`
# - a flat view of the inputs, which a kernel without Numba's runtime cannot create
type Workspace = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@inline_kernel
def _multiply_panel(a: np.ndarray, i: int, pitch: int, step: int, b: np.ndarray, j: int, count: int) -> Any:
    """Return, for each r below `REGISTER_ROWS`, Σ_k `a[i + r·pitch + k·step]` · (row k of the panel at `b[j]`)."""
    s0 = s1 = s2 = s3 = s4 = s5 = splat(np.float32(0), PANEL_WIDTH)
    for _ in range(count):
        vector = load(b, j, PANEL_WIDTH)
        s0 += vector * a[np.uint64(i)]
        s1 += vector * a[np.uint64(i + pitch)]
        s2 += vector * a[np.uint64(i + 2 * pitch)]
        s3 += vector * a[np.uint64(i + 3 * pitch)]
        s4 += vector * a[np.uint64(i + 4 * pitch)]
        s5 += vector * a[np.uint64(i + 5 * pitch)]
        i += step
        j += PANEL_WIDTH
    return s0, s1, s2, s3, s4, s5


@inline_kernel
def _count_tiles(x: np.ndarray) -> tuple[int, int, int, int]:
    """Return the number of tiles along z, y and x, and in all."""
    depth, rows, columns = max(x.shape[1] - 1, 1), (x.shape[2] + 1) // TILE_SIDE, (x.shape[3] + 1) // TILE_SIDE
    return depth, rows, columns, len(x) * depth * rows * columns


@inline_kernel
def _locate_tile(x: np.ndarray, index: int) -> tuple[Any, int, int, int]:
    """Return the slice of a tile, the pixel index of its first input, and the last row and column that exist."""
    depth, rows, columns, _ = _count_tiles(x)
    position, z = divmod(np.uint32(index), np.uint32(depth))
    position, column = divmod(np.uint32(position), np.uint32(columns))
    item, row = divmod(np.uint32(position), np.uint32(rows))
    y, first_x = np.int64(row) * TILE_SIDE, np.int64(column) * TILE_SIDE
    pixel = ((np.int64(item) * x.shape[1] + np.int64(z)) * x.shape[2] + y) * x.shape[3] + first_x
    return np.int64(z), pixel, x.shape[2] - 1 - y, x.shape[3] - 1 - first_x


@inline_kernel
def _transform_inputs(x: np.ndarray, first: int, count: int, scratch: np.ndarray, block: np.ndarray) -> None:
    """Fill (point, tile, channel) `block` from `count` tiles, and in a volume from the tile on either side too."""
    channels, halo, tile_count = x.shape[4], int(x.shape[1] > 1), _count_tiles(x)[3]
    for row in range(count + 2 * halo):
        index = first + row - halo
        _, pixel, last_row, last_column = _locate_tile(x, index if 0 <= index < tile_count else 0)
        for channel in range(0, channels, LANES):
            tile = pixel * channels + channel, last_row, last_column
            winograd.transform_input(x, tile, scratch, block, row * channels + channel, block.shape[1])


@inline_kernel
def _locate_filter(weights: np.ndarray, filters: np.ndarray, z: int, source: int, channel: int) -> tuple[int, int]:
    """Return the offsets of a vector of 3×3 filters in `weights`, and of its first point in `filters`."""
    _, _, inputs, outputs = weights.shape
    tap, (panel, lane) = z * (-(-inputs // LANES) * LANES) + source, divmod(channel, PANEL_WIDTH)
    return (9 * z * inputs + source) * outputs + channel, (
        panel * POINT_COUNT * filters.shape[2] + tap
    ) * PANEL_WIDTH + lane


@inline_kernel
def _transform_weights(weights: np.ndarray, scratch: np.ndarray, filters: np.ndarray) -> None:
    """Fill (panel, point, tap, `PANEL_WIDTH`) `filters`. The taps of padding channels are not written."""
    for panel in range(0, len(filters) * PANEL_WIDTH, PANEL_WIDTH):
        for z in range(len(weights) // 3):
            for source in range(weights.shape[2]):
                for channel in range(panel, panel + PANEL_WIDTH, LANES):
                    offset, start = _locate_filter(weights, filters, z, source, channel)
                    winograd.transform_filter(weights, offset, scratch, filters, start)


@kernel
def convolve_layer(
    x: np.ndarray, weights: np.ndarray, bias: np.ndarray, floor: float, workspace: Workspace, out: np.ndarray
) -> None:
    """Fill `out` with max(`x` ∗ `weights` + `bias`, `floor`). The filters of padding channels must be 0."""
    inputs, outputs, tap_count, tile_count = (
        x.shape[4],
        out.shape[4],
        (3 if x.shape[1] > 1 else 1) * x.shape[4],
        _count_tiles(x)[3],
    )
    (scratch, block, products, filters, flat_block), stride = workspace, workspace[2].shape[1]
    clear_border(out)
    _transform_weights(weights, scratch, filters)  # faster than reading four times as many back from memory
    for first in range(0, tile_count, BLOCK_TILES):
        count = min(BLOCK_TILES, tile_count - first)
        _transform_inputs(x, first, count, scratch, block)
        for panel in range(len(filters)):
            for point in range(POINT_COUNT):
                panel_start = (panel * POINT_COUNT + point) * filters.shape[2] * PANEL_WIDTH
                for row in range(0, count, REGISTER_ROWS):
                    start = point * block.shape[1] + row * inputs
                    sums = _multiply_panel(flat_block, start, inputs, 1, filters, panel_start, tap_count)
                    for lane in range(REGISTER_ROWS):
                        store(products, point * stride + (row + lane) * PANEL_WIDTH, sums[lane])
            for row in range(count):
                z, pixel, last_row, last_column = _locate_tile(x, first + row)
                for lane in range(0, PANEL_WIDTH if z or x.shape[1] == 1 else 0, LANES):
                    channel = panel * PANEL_WIDTH + lane
                    tile, biases = (pixel * outputs + channel, last_row, last_column), load(bias, channel, LANES)
                    start = row * PANEL_WIDTH + lane
                    winograd.transform_output(products, start, stride, biases, floor, scratch, out, tile)


@kernel
def compute_weight_gradient(
    x: np.ndarray, out_gradient: np.ndarray, workspace: Workspace, gradient: np.ndarray
) -> None:
    """Write the weights' gradient of `convolve_layer`."""
    inputs, outputs, tile_count = x.shape[4], out_gradient.shape[4], _count_tiles(x)[3]
    (scratch, block, panel_block, sums, flat_block), stride = workspace, workspace[2].shape[1]
    for first in range(0, tile_count, BLOCK_TILES):
        count = min(BLOCK_TILES, tile_count - first)
        _transform_inputs(x, first, count, scratch, block)
        for panel in range(len(sums)):
            for row in range(count):
                _, pixel, last_row, last_column = _locate_tile(x, first + row)
                for lane in range(0, PANEL_WIDTH, LANES):
                    tile = pixel * outputs + panel * PANEL_WIDTH + lane, last_row, last_column
                    start = row * PANEL_WIDTH + lane
                    winograd.transform_output_gradient(out_gradient, tile, scratch, panel_block, start, stride)
            for point in range(POINT_COUNT):
                for tap in range(0, sums.shape[2], REGISTER_ROWS):
                    start = point * block.shape[1] + tap
                    products = _multiply_panel(flat_block, start, 1, inputs, panel_block, point * stride, count)
                    for lane in range(REGISTER_ROWS):
                        offset = ((panel * POINT_COUNT + point) * sums.shape[2] + tap + lane) * PANEL_WIDTH
                        store(
                            sums, offset, products[lane] + load(sums, offset, PANEL_WIDTH) if first else products[lane]
                        )
    for panel in range(0, len(sums) * PANEL_WIDTH, PANEL_WIDTH):
        for z in range(len(gradient) // 3):
            for source in range(gradient.shape[2]):
                for channel in range(panel, panel + PANEL_WIDTH, LANES):
                    offset, start = _locate_filter(gradient, sums, z, source, channel)
                    winograd.transform_filter_gradient(sums, start, scratch, gradient, offset)
