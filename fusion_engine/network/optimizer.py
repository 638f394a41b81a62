"""The Muon optimizer: Nesterov momentum, orthogonalised for each layer."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from fusion_engine.runtime.pool import map_parallel

_WEIGHT_DECAY, _MOMENTUM = 0.05, 0.9
_BIAS_STEP = 0.3  # the norm of a bias update, relative to the learning rate, since biases are not orthogonalised
_MIN_NORM = 1e-15  # avoids a division by 0 for a layer without a gradient; its square is a normal float32


def update_parameters(
    parameters: Sequence[np.ndarray], momenta: Sequence[np.ndarray], shards: Sequence[Sequence[np.ndarray]], rate: float
) -> None:
    """Apply one step to `parameters` and `momenta` in place. `shards` holds the gradients of each part of a batch."""

    def update_parameter(index: int) -> None:
        gradient = reduce(operator.iadd, (gradients[index] for gradients in shards))
        _update_parameter(parameters[index], momenta[index], gradient, rate)

    map_parallel(update_parameter, range(len(parameters)))


def _update_parameter(parameter: np.ndarray, momentum: np.ndarray, gradient: np.ndarray, rate: float) -> None:
    """Apply one optimizer step to `parameter` and `momentum`, in place. Overwrites `gradient`."""
    momentum += gradient
    momentum *= _MOMENTUM  # stored with the next step's decay, which the Nesterov direction needs too
    gradient += momentum
    if parameter.ndim > 1:
        direction = gradient.reshape(-1, parameter.shape[-1])
        parameter *= 1 - rate * _WEIGHT_DECAY
        parameter -= (direction @ (rate * _compute_orthogonalizer(direction))).reshape(parameter.shape)
    else:
        parameter -= rate * _BIAS_STEP / (np.linalg.norm(gradient) + _MIN_NORM) * gradient


def _compute_orthogonalizer(matrix: np.ndarray, iteration_count: int = 4) -> np.ndarray:
    """Return the square factor that brings the singular values of a tall `matrix` near 1.

    Muon's quintic Newton–Schulz iteration acts on the small Gram matrix here, not on `matrix` itself.
    """
    gram = matrix.T @ matrix
    identity, norm = np.eye(len(gram), dtype=np.float32), np.sqrt(gram.trace()) + _MIN_NORM
    gram /= norm**2
    factors: list[np.ndarray] = []
    for _ in range(iteration_count):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(3.4445 * identity - 4.775 * gram + 2.0315 * (gram @ gram))
    return reduce(operator.matmul, factors) / norm
