"""The layers other than convolution, on activations as `convolution` describes them.

A line is one row of interior pixels.
"""

import numpy as np

from fusion_engine.kernels import _simd as simd
from fusion_engine.kernels._jit import inline_kernel, kernel
from fusion_engine.kernels._simd import LANES

_LANES = 2 * LANES  # two registers per vector


@inline_kernel
def _measure_interior(x: np.ndarray) -> tuple[int, int]:
    """Return the thickness of the border along z, and the number of lines."""
    border = int(x.shape[1] > 1)
    return border, x.shape[0] * (x.shape[1] - 2 * border) * (x.shape[2] - 2)


@inline_kernel
def _unravel_line(x: np.ndarray, line: int) -> tuple[int, int, int]:
    """Return the item, z and y of `line`, in interior coordinates."""
    plane, y = divmod(line, x.shape[2] - 2)
    item, z = divmod(plane, x.shape[1] - 2 * _measure_interior(x)[0])
    return item, z, y


@inline_kernel
def _get_line_start(x: np.ndarray, item: int, z: int, y: int) -> int:
    """Return the flat pixel index of the first interior pixel of a line."""
    return ((item * x.shape[1] + z + _measure_interior(x)[0]) * x.shape[2] + y + 1) * x.shape[3] + 1


@kernel
def apply_relu_backward(gradient: np.ndarray, out: np.ndarray, floor: float, bias_gradient: np.ndarray) -> None:
    """Zero `gradient` where `out` was clipped to `floor`, and write its sum per channel to `bias_gradient`."""
    channels = out.shape[-1]
    bias_gradient[:] = 0
    for start in range(0, out.size, channels):
        for channel in range(0, channels, _LANES):
            values = simd.load(gradient, start + channel, _LANES)
            masked = simd.select(simd.load(out, start + channel, _LANES) > floor, values, 0)
            simd.store(gradient, start + channel, masked)
            simd.store(bias_gradient, channel, simd.load(bias_gradient, channel, _LANES) + masked)


@kernel
def pool_blocks(fine: np.ndarray, factor: float, coarse: np.ndarray) -> None:
    """Set each pixel of `coarse` to `factor` times the sum of its 2×2 or 2×2×2 pixels in `fine`."""
    channels, (border, line_count) = fine.shape[4], _measure_interior(coarse)
    clear_border(coarse)
    for line in range(line_count):
        item, z, y = _unravel_line(coarse, line)
        for x in range(coarse.shape[3] - 2):
            out_offset = (_get_line_start(coarse, item, z, y) + x) * channels
            for channel in range(0, channels, _LANES):
                total = simd.splat(np.float32(0), _LANES)
                for row in range(2 << border):
                    offset = (_get_line_start(fine, item, 2 * z + row // 2, 2 * y + row % 2) + 2 * x) * channels
                    total += simd.load(fine, offset + channel, _LANES)
                    total += simd.load(fine, offset + channels + channel, _LANES)
                simd.store(coarse, out_offset + channel, total * factor)


@kernel
def add_upsampled(coarse: np.ndarray, factor: float, fine: np.ndarray, out: np.ndarray) -> None:
    """Set `out` to `fine` plus `factor` times the pixel of `coarse` above it: the transpose of `pool_blocks`."""
    channels = fine.shape[4]
    clear_border(out)
    for line in range(_measure_interior(fine)[1]):
        item, z, y = _unravel_line(fine, line)
        for x in range(fine.shape[3] - 2):
            out_offset = (_get_line_start(fine, item, z, y) + x) * channels
            offset = (_get_line_start(coarse, item, z // 2, y // 2) + x // 2) * channels
            for channel in range(0, channels, _LANES):
                scaled = simd.load(coarse, offset + channel, _LANES) * factor
                simd.store(out, out_offset + channel, simd.load(fine, out_offset + channel, _LANES) + scaled)


@inline_kernel
def clear_border(x: np.ndarray) -> None:
    """Zero the border of activations whose interior the caller fills."""
    border, pitch = _measure_interior(x)[0], x.shape[3] * x.shape[4]
    zeros = simd.splat(np.float32(0), LANES)
    for item in range(len(x)):
        for z in range(x.shape[1]):
            for y in range(x.shape[2]):
                start = ((item * x.shape[1] + z) * x.shape[2] + y) * pitch
                is_interior = border <= z < x.shape[1] - border and 0 < y < x.shape[2] - 1
                for offset in range(0, x.shape[4] if is_interior else (pitch + LANES) // 2, LANES):
                    simd.store(x, start + offset, zeros)
                    simd.store(x, start + pitch - LANES - offset, zeros)


@kernel
def copy_blocks(images: np.ndarray, blocks: np.ndarray, flat: np.ndarray, to_images: bool) -> None:
    """Copy between (item, channel, z, y, x) `images` and activations that hold each 2×2 or 2×2×2 block as channels.

    `flat` is a flat view of `blocks`.
    """
    (border, line_count), channels = _measure_interior(blocks), images.shape[1]
    for line in range(line_count):
        item, z, y = _unravel_line(blocks, line)
        start, stride = _get_line_start(blocks, item, z, y) * blocks.shape[4], np.uint64(blocks.shape[4])
        for row in range(2 << border):
            for channel in range(channels):
                pixels = images[item, channel, 2 * z + row // 2, 2 * y + row % 2]
                even, odd = (
                    flat[start + 2 * row * channels + channel :],
                    flat[start + (2 * row + 1) * channels + channel :],
                )
                for x in range(np.uint64(len(pixels) // 2)):
                    left = x + x
                    if to_images:
                        pixels[left], pixels[left + np.uint64(1)] = even[x * stride], odd[x * stride]
                    else:
                        even[x * stride], odd[x * stride] = pixels[left], pixels[left + np.uint64(1)]
