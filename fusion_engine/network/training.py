"""Training of the corrector's networks, one per fold of the atlases."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from typing import Self

import numpy as np

from fusion_engine.network.augmentation import PatchSampler
from fusion_engine.network.loss import compute_loss_gradient, compute_softmax
from fusion_engine.network.optimizer import update_parameters
from fusion_engine.network.patches import NetworkExample, count_input_channels
from fusion_engine.network.unet import Tape, UNet, UNetLayout
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import ProgressCallback, track_progress

_LEARNING_RATE = 0.016  # a higher rate converges sooner, but less stably
_FULL_RATE_STEPS = 1000  # fine-tuning for fewer steps lowers the rate in proportion, or the network would not recover
_WARMUP_STEPS, _DECAY_RATE = 20, 1.5  # the rate rises linearly, and falls to 0 over the last 1 / 1.5 of the steps
_SHARD_COUNT, _PATCHES_PER_SHARD = 2, {True: 4, False: 2}  # by `slicewise`: a small batch suits the CPU


@dataclass(frozen=True, eq=False)
class _Trainer:
    """A network and its optimizer state, on a learning-rate schedule of `step_count` steps."""

    network: UNet
    momenta: list[np.ndarray]
    step_count: int
    learning_rate: float = _LEARNING_RATE

    @classmethod
    def from_network(cls, network: UNet, step_count: int, learning_rate: float = _LEARNING_RATE) -> Self:
        return cls(network, list(map(np.zeros_like, network.weights + network.biases)), step_count, learning_rate)

    @classmethod
    def create_untrained(cls, example: NetworkExample, step_count: int, seed: int) -> Self:
        label_count, layout = len(example.prior), UNetLayout.get_default(example.slicewise)
        input_count = count_input_channels(len(example.images), label_count, example.slicewise)
        network = UNet.create_untrained(layout, input_count, label_count, np.random.default_rng(seed))
        return cls.from_network(network, step_count)

    def run_steps(self, samplers: Sequence[PatchSampler], steps: range, seed: int, advance: ProgressCallback) -> Self:
        """Train in place. Each shard of a batch has its own seed, so threads change no result."""
        parameters = self.network.weights + self.network.biases
        for step in steps:
            seeds = [(seed, step, shard) for shard in range(_SHARD_COUNT)]
            shards = map_parallel(partial(self._compute_shard_gradients, samplers), seeds)
            factor = min((step + 1) / _WARMUP_STEPS, 1.0, _DECAY_RATE * (1 - step / self.step_count))
            update_parameters(parameters, self.momenta, shards, factor * self.learning_rate)
            advance()
        return self

    def _compute_shard_gradients(self, samplers: Sequence[PatchSampler], seed: tuple[int, ...]) -> list[np.ndarray]:
        rng, patch_count = np.random.default_rng(seed), _PATCHES_PER_SHARD[samplers[0].example.slicewise]
        chosen = [samplers[index] for index in rng.integers(len(samplers), size=patch_count)]
        images, truth = map(np.stack, zip(*(sampler.sample_patch(rng) for sampler in chosen)))
        tape: Tape = []
        probabilities = compute_softmax(self.network.compute_logits(images, tape))
        annotated = np.array([sampler.annotated for sampler in chosen])
        return self.network.compute_gradients(tape, compute_loss_gradient(probabilities, truth, annotated))


def train_fold_networks(
    examples: Sequence[NetworkExample],
    folds: Sequence[int],
    step_count: int,
    shared_fraction: float = 0.0,
    is_strong: bool = False,
) -> list[UNet]:
    """Train one U-Net per fold, numbered from 0, on the labelled `examples` of the other folds.

    Folds 0 and 1, 2 and 3, and so on, take the first `shared_fraction` of the steps as one network, which is trained
    on neither fold. That saves half of those steps, and no network sees its own fold. `is_strong` is `PatchSampler`'s.
    """
    samplers, fold_count = [PatchSampler(example, is_strong) for example in examples], max(folds) + 1
    shared_steps = round(shared_fraction * step_count)
    groups = list(batched(range(fold_count), 2 if shared_steps else 1, strict=False))

    def run_steps(trainer: _Trainer, excluded: Sequence[int], steps: range) -> _Trainer:
        others = [sampler for sampler, fold in zip(samplers, folds) if fold not in excluded]
        return trainer.run_steps(others, steps, excluded[0], advance)

    def train_group(group: Sequence[int]) -> list[UNet]:
        shared = run_steps(_Trainer.create_untrained(examples[0], step_count, group[0]), group, range(shared_steps))
        remaining = range(shared_steps, step_count)
        return map_parallel(lambda fold: run_steps(deepcopy(shared), [fold], remaining).network, group)

    total_steps = len(groups) * shared_steps + fold_count * (step_count - shared_steps)
    with track_progress("Training the networks", total_steps) as advance:
        return list(chain.from_iterable(map_parallel(train_group, groups)))


def fine_tune_network(
    network: UNet,
    examples: Sequence[NetworkExample],
    step_count: int,
    seed: int,
    advance: ProgressCallback,
    is_strong: bool,
) -> UNet:
    """Return a copy of `network` that is trained further on the labelled `examples`, which may repeat."""
    samplers = {example: PatchSampler(example, is_strong) for example in dict.fromkeys(examples)}
    trainer = _Trainer.from_network(
        deepcopy(network), step_count, _LEARNING_RATE * min(step_count / _FULL_RATE_STEPS, 1)
    )
    return trainer.run_steps([samplers[example] for example in examples], range(step_count), seed, advance).network
