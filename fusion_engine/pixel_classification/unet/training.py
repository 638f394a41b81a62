"""Train a network in stages, between which it can be scored, copied or given other examples."""

from copy import copy, deepcopy
from functools import partial
from typing import Self

import numpy as np

from fusion_engine.network.loss import compute_loss_gradient, compute_softmax
from fusion_engine.network.optimizer import update_parameters
from fusion_engine.network.unet import Tape, UNet, UNetLayout
from fusion_engine.pixel_classification.unet.model import NetworkModel, NetworkSettings
from fusion_engine.pixel_classification.unet.sampling import PatchSampler, PatchSource
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import ProgressCallback

# By `slicewise`. A deeper 3D network would need a halo that is larger than the blocks that fit in memory.
_LAYOUTS = {True: UNetLayout((1, 2, 2), (32, 64, 64, 64)), False: UNetLayout((2, 2, 2), (32, 64))}
_MIN_LEVEL_SIDE = 6  # pixels of a patch; a coarser level would see mostly padding, and fail on larger images
_FIRST_BIAS_DEVIATION = 1.0  # that of the normalised intensities
_SHARD_COUNT, _PATCHES_PER_SHARD = 2, {True: 2, False: 1}
_LEARNING_RATE, _WARMUP_STEPS, _DECAY_RATE = 0.012, 20, 1.5  # the rate falls to 0 over the last 1 / 1.5 of the steps
_AVERAGING_INTERVAL, _AVERAGED_FRACTION = 4, 0.15  # the moving average spans this fraction of the steps so far


class NetworkTrainer:
    """A network and its optimizer state, on a learning-rate schedule of `step_count` steps."""

    def __init__(
        self, source: PatchSource, values: np.ndarray, settings: NetworkSettings, step_count: int, seed: int
    ) -> None:
        self.settings, self.step, self._step_count, self._seed = settings, 0, step_count, seed
        self._values, self._sampler = np.asarray(values, np.int64), PatchSampler(source, settings)
        input_count, rng = len(source.scale) * len(settings.slice_offsets), np.random.default_rng(seed)
        block, widths = _LAYOUTS[settings.slicewise]
        layout = UNetLayout(block, widths[: int(np.log2(self._sampler.shape[-1] / _MIN_LEVEL_SIDE))])
        self._network = UNet.create_untrained(layout, input_count, len(values), rng)
        # With zero biases, the network starts indifferent to the intensities' magnitude, and learns thresholds slowly.
        self._network.biases[0][:] = rng.normal(0, _FIRST_BIAS_DEVIATION, widths[0])
        self._momenta = list(map(np.zeros_like, self._network.weights + self._network.biases))
        self._average = deepcopy(self._network)

    def fork(self, source: PatchSource, settings: NetworkSettings) -> Self:
        """Return a copy that continues on `source`, with `settings` that keep the network's shape."""
        other = copy(self)
        other._network, other._momenta, other._average = deepcopy((self._network, self._momenta, self._average))
        other.settings, other._sampler = settings, PatchSampler(source, settings)
        return other

    def get_model(self) -> NetworkModel:
        """Return the current model. Before the last step, averaged weights stand in for the rate's decay."""
        network = self._network if self.step == self._step_count else self._average
        return NetworkModel(self.settings, network, self._values, self._sampler.source.scale)

    def train_until(self, stop: int, advance: ProgressCallback) -> Self:
        """Train in place. Each shard of a batch has its own seed, so threads change no result."""
        parameters = self._network.weights + self._network.biases
        warmup_count = min(_WARMUP_STEPS, self._step_count / 10)
        for step in range(self.step, stop):
            shards = map_parallel(partial(self._compute_gradients, step), range(_SHARD_COUNT))
            rate = _LEARNING_RATE * min((step + 1) / warmup_count, 1.0, _DECAY_RATE * (1 - step / self._step_count))
            update_parameters(parameters, self._momenta, shards, rate)
            self.step = step + 1
            if self.step % _AVERAGING_INTERVAL == 0:
                weight = min(1.0, _AVERAGING_INTERVAL / (_AVERAGED_FRACTION * self.step))
                for average, parameter in zip(self._average.weights + self._average.biases, parameters):
                    average += weight * (parameter - average)
            advance()
        return self

    def _compute_gradients(self, step: int, shard: int) -> list[np.ndarray]:
        rng = np.random.default_rng([self._seed, step, shard])
        images, truth, annotated = self._sampler.sample_batch(_PATCHES_PER_SHARD[self.settings.slicewise], rng)
        tape: Tape = []
        probabilities = compute_softmax(self._network.compute_logits(images, tape))
        gradient = compute_loss_gradient(probabilities, truth, annotated, max(1.0, float(truth.sum())))
        return self._network.compute_gradients(tape, gradient)
