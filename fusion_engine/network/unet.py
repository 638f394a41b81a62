"""A U-Net with its backward pass. It packs blocks of 2×2 pixels or 2×2×2 voxels into channels (space-to-depth)."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple, Self

import numpy as np

from fusion_engine.network import layers
from fusion_engine.runtime.buffers import round_up

type Layer = Callable[[np.ndarray], np.ndarray]
type Tape = list[tuple[np.ndarray, np.ndarray]]  # each layer's input and output, for the backward pass

_CHANNEL_STEP = 32  # a multiple of the kernels' `PANEL_WIDTH` on every processor, so that stored weights suit all
_MIN_WIDTH = 6  # of the coarsest level, in pixels: the width of a training patch, which the networks are used to
_OUTPUT_INIT_SCALE = 0.1  # starts the probabilities near uniform


class UNetLayout(NamedTuple):
    """The architecture of a `UNet`."""

    block: tuple[int, int, int]  # the downsampling factor of each level along z, y and x
    widths: tuple[int, ...]  # the channel count of each level

    @classmethod
    def get_default(cls, slicewise: bool) -> Self:
        """Return the 2D or the 3D architecture. Stored libraries hold only the weights, so they depend on it."""
        return cls((1, 2, 2), (32, 64, 96, 96)) if slicewise else cls((2, 2, 2), (32, 64, 64))

    @property
    def has_valid_widths(self) -> bool:
        return all(type(width) is int and width > 0 and width % _CHANNEL_STEP == 0 for width in self.widths)

    @property
    def alignment(self) -> tuple[int, ...]:
        """The size of a pixel of the coarsest level, along z, y and x."""
        return tuple(factor ** len(self.widths) for factor in self.block)

    @property
    def receptive_radius(self) -> tuple[int, ...]:
        """How far the border of an input of valid shape affects the logits, along z, y and x."""
        radius = 2  # in pixels of the current level
        for _ in self.widths[1:]:
            radius = -(-radius // 2) + 2
        for _ in self.widths[1:]:
            radius = 2 * (radius + 1) + 1
        return tuple(2 * (radius + 1) * (factor > 1) for factor in self.block)

    def pad_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the smallest valid input shape that contains `shape`."""
        steps = np.array(self.alignment)
        return tuple((np.maximum(-(-np.array(shape) // steps), (1, 1, _MIN_WIDTH)) * steps).tolist())

    def compute_layer_shapes(self, channel_count: int, label_count: int) -> list[tuple[int, int, int, int]]:
        """Return the weights' shapes: two layers per encoder level, two per decoder level and one for the logits."""
        encoder = [width for width in self.widths for _ in range(2)]
        decoder = [width for width in self.widths[-2::-1] for _ in range(2)]
        block_size, row_count = prod(self.block), 3 ** self.block[0]
        outputs = round_up(block_size * label_count, _CHANNEL_STEP)
        return [(row_count, 3, *pair) for pair in pairwise([block_size * channel_count, *encoder, *decoder, outputs])]


@dataclass(frozen=True, eq=False)
class UNet:
    """The parameters of a U-Net with average pooling, ReLU activations and additive skip connections."""

    layout: UNetLayout
    weights: list[np.ndarray]
    biases: list[np.ndarray]
    label_count: int

    @classmethod
    def create_untrained(cls, layout: UNetLayout, input_count: int, label_count: int, rng: np.random.Generator) -> Self:
        """Create a network for `input_count` channels, with He-initialised weights and zero biases."""
        shapes = layout.compute_layer_shapes(input_count, label_count)
        weights = [rng.normal(0, (2 / prod(shape[:3])) ** 0.5, shape).astype(np.float32) for shape in shapes]
        weights[-1] *= _OUTPUT_INIT_SCALE
        return cls(layout, weights, [np.zeros(shape[3], np.float32) for shape in shapes], label_count)

    def compute_logits(self, images: np.ndarray, tape: Tape | None = None) -> np.ndarray:
        """Map (item, channel, z, y, x) `images` to (item, label, z, y, x) logits, and record the layers on `tape`."""
        apply_layer = self._create_layer_sequence(tape)
        skips = self._encode_images(images, len(self.layout.widths), apply_layer)
        x = skips.pop()
        while skips:
            x = apply_layer(layers.add_upsampled(apply_layer(x), 1.0, skips.pop()))
        return layers.unpack_blocks(apply_layer(x), (len(images), self.label_count, *images.shape[2:]))

    def compute_features(self, images: np.ndarray, level_count: int) -> np.ndarray:
        """Return the (item, feature, z, y, x) activations of the encoder after `level_count` levels."""
        x = self._encode_images(images, level_count, self._create_layer_sequence(None))[-1]
        return np.moveaxis(x[:, 1:-1, 1:-1, 1:-1] if x.shape[1] > 1 else x[:, :, 1:-1, 1:-1], -1, 1)

    def _create_layer_sequence(self, tape: Tape | None) -> Layer:
        """Return a function that applies the next layer at each call."""
        layer_indices = iter(range(len(self.weights)))

        def apply_layer(x: np.ndarray) -> np.ndarray:
            index = next(layer_indices)
            out = layers.convolve_layer(x, self.weights[index], self.biases[index], self._get_floor(index))
            if tape is not None:
                tape.append((x, out))
            return out

        return apply_layer

    def _encode_images(self, images: np.ndarray, level_count: int, apply_layer: Layer) -> list[np.ndarray]:
        """Return the output of each of the first `level_count` encoder levels."""
        outputs = [apply_layer(apply_layer(layers.pack_blocks(images)))]
        while len(outputs) < level_count:
            outputs.append(apply_layer(apply_layer(layers.pool_blocks(outputs[-1], 1 / prod(self.layout.block)))))
        return outputs

    def compute_gradients(self, tape: Tape, logit_gradient: np.ndarray) -> list[np.ndarray]:
        """Backpropagate `logit_gradient`, and return the gradients of `weights + biases`. Empties `tape`."""
        weight_gradients: list[np.ndarray] = []
        bias_gradients = [np.empty_like(bias) for bias in self.biases]

        def propagate_back(gradient: np.ndarray) -> np.ndarray:
            x, out = tape.pop()
            index = len(tape)
            layers.apply_relu_backward(gradient, out, self._get_floor(index), bias_gradients[index])
            weight_gradients.insert(0, layers.compute_weight_gradient(x, self.weights[index], gradient))
            return layers.compute_input_gradient(self.weights[index], gradient) if index else gradient

        gradient, skips = propagate_back(layers.pack_blocks(logit_gradient, len(self.biases[-1]))), []
        for _ in self.layout.widths[1:]:
            skips.append(propagate_back(gradient))
            gradient = propagate_back(layers.pool_blocks(skips[-1], 1.0))
        for skip in reversed(skips):
            gradient = layers.add_upsampled(propagate_back(propagate_back(gradient)), 1 / prod(self.layout.block), skip)
        propagate_back(propagate_back(gradient))
        return weight_gradients + bias_gradients

    def _get_floor(self, index: int) -> float:
        """Return the lower bound on the output of layer `index`: 0 for a ReLU, and none for the logits."""
        return -np.inf if index == len(self.weights) - 1 else 0.0
