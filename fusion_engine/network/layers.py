"""The layers of the U-Net, on the zero-bordered (item, z, y, x, channel) activations of the kernels."""

from math import prod

import numpy as np

from fusion_engine.kernels.loader import Precompiled
from fusion_engine.runtime.buffers import ThreadBuffers, allocate_aligned, round_up

_POINT_PADDING = 16  # floats between the points of a block, so that they map to different cache sets
_buffers = ThreadBuffers()
# Importing Numba would take longer than predicting a typical image.
_convolution, _layers = Precompiled("network.convolution"), Precompiled("network.layers")


def convolve_layer(x: np.ndarray, weights: np.ndarray, bias: np.ndarray, floor: float) -> np.ndarray:
    """Return max(`x` ∗ `weights` + `bias`, `floor`)."""
    workspace, out = _get_workspace(x, weights), _allocate_activations((*x.shape[:-1], len(bias)))
    if weights.shape[2] < x.shape[-1]:
        workspace[3].fill(0)
    _convolution.convolve_layer(x, weights, bias, floor, workspace, out)
    return out


def compute_weight_gradient(x: np.ndarray, weights: np.ndarray, out_gradient: np.ndarray) -> np.ndarray:
    """Return the gradient of the `weights` of `convolve_layer`."""
    gradient = np.empty_like(weights)
    _convolution.compute_weight_gradient(x, out_gradient, _get_workspace(x, weights), gradient)
    return gradient


def compute_input_gradient(weights: np.ndarray, out_gradient: np.ndarray) -> np.ndarray:
    """Return the gradient of the input of `convolve_layer`."""
    transposed = np.ascontiguousarray(weights[::-1, ::-1].swapaxes(2, 3))
    return convolve_layer(out_gradient, transposed, np.zeros(weights.shape[2], np.float32), -np.inf)


def apply_relu_backward(gradient: np.ndarray, out: np.ndarray, floor: float, bias_gradient: np.ndarray) -> None:
    """Zero `gradient` where `out` was clipped to `floor`, and write its sum per channel to `bias_gradient`."""
    _layers.apply_relu_backward(gradient, out, floor, bias_gradient)


def pool_blocks(fine: np.ndarray, factor: float) -> np.ndarray:
    """Return `factor` times the sum of each 2×2 or 2×2×2 block."""
    item_count, *sides, channel_count = fine.shape
    coarse = _allocate_activations((item_count, *(side // 2 + 1 for side in sides), channel_count))
    _layers.pool_blocks(fine, factor, coarse)
    return coarse


def add_upsampled(coarse: np.ndarray, factor: float, fine: np.ndarray) -> np.ndarray:
    """Return `fine` plus `factor` times `coarse`, upsampled by repetition."""
    out = _allocate_activations(fine.shape)
    _layers.add_upsampled(coarse, factor, fine, out)
    return out


def pack_blocks(images: np.ndarray, min_channel_count: int = 0) -> np.ndarray:
    """Convert (item, channel, z, y, x) `images` to activations at half resolution, padded with zero channels."""
    sides = [side // 2 + 2 if side > 1 else 1 for side in images.shape[2:]]
    channel_count = max(images.shape[1] * prod(min(side, 2) for side in sides), min_channel_count)
    blocks = allocate_aligned((len(images), *sides, round_up(channel_count, _convolution.INPUT_STEP)), np.float32)
    _layers.copy_blocks(np.ascontiguousarray(images, np.float32), blocks, blocks.ravel(), False)
    return blocks


def unpack_blocks(blocks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Convert activations to (item, channel, z, y, x) images of `shape`: the inverse of `pack_blocks`."""
    images = np.empty(shape, np.float32)
    _layers.copy_blocks(images, blocks, blocks.ravel(), True)
    return images


def _allocate_activations(shape: tuple[int, ...]) -> np.ndarray:
    return allocate_aligned(shape, np.float32, np.empty)


def _get_workspace(x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return this thread's buffers for the layer that has input `x` and `weights`."""
    tap_count, width = round_up(len(weights) // 3 * x.shape[-1], _convolution.REGISTER_ROWS), _convolution.PANEL_WIDTH
    inputs = _buffers("inputs", _convolution.POINT_COUNT, (_convolution.BLOCK_TILES + 2) * x.shape[-1] + _POINT_PADDING)
    return (
        _buffers("scratch", _convolution.POINT_COUNT, width),
        inputs,
        _buffers("outputs", _convolution.POINT_COUNT, _convolution.BLOCK_TILES * width + _POINT_PADDING),
        _buffers("filters", weights.shape[3] // width, _convolution.POINT_COUNT, tap_count, width),
        inputs.ravel(),
    )
