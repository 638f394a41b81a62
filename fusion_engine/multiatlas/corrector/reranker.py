"""The corrector for any number of labels: one multilayer perceptron scores each candidate label of a voxel."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from fusion_engine.core.probabilities import Probabilities, Votes
from fusion_engine.multiatlas.corrector.candidates import CANDIDATE_COUNT, Candidates, count_features
from fusion_engine.network.optimizer import update_parameters
from fusion_engine.runtime.pool import check_cancelled, map_parallel

_WIDTH = 32  # of both hidden layers
_BEST_OTHER_RANKS = [1, *[0] * (CANDIDATE_COUNT - 1)]  # for each candidate, the rank of the best other one
_BATCH_SIZE, _LEARNING_RATE = 1024, 0.03  # voxels per step, and the initial rate, which falls linearly to 0
_CHUNK_SIZE = 1024  # voxels per prediction, so that the activations stay in the cache
_FUSION_WEIGHT = 0.3  # of the fusion's probabilities in the result; without them, the smallest structures shrink


@dataclass(frozen=True, eq=False)
class Reranker:
    """A perceptron that scores a candidate from its features, its best rival's and the voxel's.

    It has no parameters per label: with few atlases, they would learn each subject's errors.
    """

    parameters: list[np.ndarray]  # see `list_shapes`

    @staticmethod
    def list_shapes(modality_count: int) -> list[tuple[int, ...]]:
        """List the shapes of the weights and the bias of both hidden layers, and of the output weights."""
        candidate_count, voxel_count = count_features(modality_count)
        return [(2 * candidate_count + voxel_count, _WIDTH), (_WIDTH,), (_WIDTH, _WIDTH), (_WIDTH,), (_WIDTH,)]

    @classmethod
    def create_untrained(cls, modality_count: int, rng: np.random.Generator) -> Self:
        shapes = cls.list_shapes(modality_count)
        return cls([rng.normal(0, (2 / shape[0]) ** 0.5, shape).astype(np.float32) for shape in shapes])

    def correct_probabilities(self, probabilities: Probabilities, candidates: Candidates) -> Probabilities:
        """Correct the `probabilities` of the voxels of `candidates`."""

        def predict_chunk(start: int) -> np.ndarray:
            chunk = candidates.select_rows(slice(start, start + _CHUNK_SIZE))
            fused = chunk.features[..., 0].astype(np.float32) * (chunk.labels >= 0)
            blended = (1 - _FUSION_WEIGHT) * self.compute_activations(chunk)[-1] + _FUSION_WEIGHT * fused
            return blended / blended.sum(axis=1, keepdims=True)

        if not len(candidates.voxels):
            return probabilities
        scores = np.concatenate(map_parallel(predict_chunk, range(0, len(candidates.voxels), _CHUNK_SIZE)))
        predicted, is_kept = probabilities.label_indices.copy(), np.ones(probabilities.label_indices.size, bool)
        predicted.put(candidates.voxels, np.take_along_axis(candidates.labels, scores.argmax(axis=1)[:, None], 1))
        is_kept[candidates.voxels] = False
        kept = Votes(*(array[is_kept[probabilities.votes.voxels]] for array in probabilities.votes))
        rows, ranks = np.nonzero(scores)
        voxels, labels = candidates.voxels[rows].astype(np.uint32), candidates.labels[rows, ranks].astype(np.uint16)
        return Probabilities(predicted, Votes.from_chunks([kept, Votes(voxels, labels, scores[rows, ranks])]))

    def compute_activations(self, candidates: Candidates) -> list[np.ndarray]:
        """Return the input and both hidden layers, one row per candidate, and the (voxel, candidate) probabilities."""
        first, first_bias, second, second_bias, output = self.parameters
        features = candidates.features.astype(np.float32)
        shared = candidates.voxel_features.astype(np.float32)[:, None].repeat(CANDIDATE_COUNT, axis=1)
        inputs = np.concatenate([features, features[:, _BEST_OTHER_RANKS], shared], axis=2).reshape(-1, len(first))
        first_hidden = np.maximum(inputs @ first + first_bias, 0)
        second_hidden = np.maximum(first_hidden @ second + second_bias, 0)
        logits = np.where(candidates.labels < 0, -np.inf, (second_hidden @ output).reshape(-1, CANDIDATE_COUNT))
        return [inputs, first_hidden, second_hidden, special.softmax(logits, axis=1)]

    def compute_gradients(self, candidates: Candidates, true_labels: np.ndarray) -> list[np.ndarray]:
        """Differentiate the mean cross-entropy. Each voxel's true label must be among its `candidates`."""
        _, _, second, _, output = self.parameters
        inputs, first_hidden, second_hidden, scores = self.compute_activations(candidates)
        logit_gradient = (scores - (candidates.labels == true_labels[:, None])).ravel() / len(scores)
        second_gradient = np.outer(logit_gradient, output) * (second_hidden > 0)
        first_gradient = second_gradient @ second.T * (first_hidden > 0)
        return [
            inputs.T @ first_gradient,
            first_gradient.sum(axis=0),
            first_hidden.T @ second_gradient,
            second_gradient.sum(axis=0),
            logit_gradient @ second_hidden,
        ]


def train_reranker(samples: Candidates, true_labels: np.ndarray, modality_count: int, step_count: int) -> Reranker:
    """Train on `samples`, whose candidates include their `true_labels`."""
    rng = np.random.default_rng(0)
    reranker = Reranker.create_untrained(modality_count, rng)
    momenta = list(map(np.zeros_like, reranker.parameters))
    for step in range(step_count):
        check_cancelled()
        rows = rng.integers(len(true_labels), size=_BATCH_SIZE)
        gradients = reranker.compute_gradients(samples.select_rows(rows), true_labels[rows])
        update_parameters(reranker.parameters, momenta, [gradients], _LEARNING_RATE * (1 - step / step_count))
    return reranker
