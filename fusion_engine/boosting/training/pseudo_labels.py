"""Extend a few strokes to a sample of the unlabelled pixels, with an ensemble of low-variance classifiers.

Strokes lie inside regions, so trees trained on them alone have no example of an edge, and label it arbitrarily.
The classifiers here interpolate between the classes instead, and ignore the channels that peak at edges.
"""

from collections.abc import Sequence
from dataclasses import replace
from operator import call

import numpy as np

from fusion_engine.boosting.maps.features import COARSE_SUFFIXES, EDGE_PREFIXES, INTENSITY_PREFIXES, PIXEL_CHANNELS
from fusion_engine.boosting.training.preparation import PreparedPart
from fusion_engine.runtime.pool import map_parallel

_UNLABELED_SAMPLES = 4000  # trades time against coverage; also sets the weight of the strokes among the samples
_MAX_CLASS_SAMPLES = 512  # stroke pixels per class for the ensemble; bounds its time
_MAX_PROTOTYPES = 192  # per class, for the nearest-neighbour classifier
_MIN_PROBABILITY = 0.01  # added before the geometric mean, so that no classifier has a veto
_INTENSITY_RIDGE, _TEXTURE_RIDGE = 0.01, 0.1  # texture spreads across edges, so it is penalized more
_NEWTON_STEPS = 5  # the ridge makes the loss nearly quadratic
_POOLED_COVARIANCE = 0.3  # weight of the mean class covariance in each class's covariance
_MIN_VARIANCE = 0.02  # of a class, as a fraction of the image's: strokes underestimate it
_DEGREES_OF_FREEDOM = 4  # of the Student's t distribution, whose tails tolerate outliers
_IMAGE_VARIANCE = 0.2  # fraction of the image's variance that is added to the within-class variance of a channel
_DISTANCE_OFFSET, _DISTANCE_POWER = 0.3, 8  # likelihood = (mean squared distance + offset) ** -power
_SHARPNESS = 2  # exponent of the pseudo-labels, which offsets the shrinkage of the trees

type _Classes = list[np.ndarray]  # the (channel, sample) values of each class


def add_pseudo_labels(parts: Sequence[PreparedPart], names: Sequence[str], seed: int) -> list[PreparedPart]:
    """Return `parts` with estimated label fractions at a sample of their `eligible` pixels.

    `names` are those of the feature channels.
    """
    rng = np.random.default_rng(seed)
    candidates = [~part.valid_mask if part.eligible is None else part.eligible & ~part.valid_mask for part in parts]
    rate = _UNLABELED_SAMPLES / max(1, sum(map(np.count_nonzero, candidates)))
    pixels = [np.nonzero(mask & (rng.random(mask.shape, np.float32) < rate)) for mask in candidates]
    indices = [index for index, name in enumerate(names) if not name.startswith(EDGE_PREFIXES)]

    def read_values(coordinates: Sequence[tuple[np.ndarray, ...]]) -> np.ndarray:
        return np.hstack([[part.volumes[index][zyx] for index in indices] for part, zyx in zip(parts, coordinates)])

    unlabeled = read_values(pixels)
    if not unlabeled.size:
        return list(parts)
    stroke_values = read_values([np.nonzero(part.valid_mask) for part in parts])
    fractions = np.hstack([part.label_fractions[:, part.valid_mask] for part in parts])
    present = np.flatnonzero(fractions.any(axis=1))
    classes = [stroke_values[:, 2 * fractions[label].astype(int) >= fractions[label].max()] for label in present]
    estimates = np.zeros((len(fractions), unlabeled.shape[1]), np.uint8)
    estimates[present] = np.rint(255 * estimate_probabilities(classes, unlabeled, [names[i] for i in indices]))
    results = []
    for part, zyx, values in zip(parts, pixels, np.split(estimates, np.cumsum([len(p[0]) for p in pixels]), axis=1)):
        label_fractions, valid_mask = part.label_fractions.copy(), part.valid_mask.copy()
        label_fractions[:, *zyx], valid_mask[zyx] = values, True
        results.append(replace(part, label_fractions=label_fractions, valid_mask=valid_mask))
    return results


def estimate_probabilities(classes: _Classes, unlabeled: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the (class, sample) probabilities of the (channel, sample) values `unlabeled`."""
    mean, deviation = unlabeled.mean(axis=1, keepdims=True), unlabeled.std(axis=1, keepdims=True) + 1
    *classes, unlabeled = (
        ((values - mean) / deviation).astype(np.float32)
        for values in (*(_subsample_columns(values, _MAX_CLASS_SAMPLES) for values in classes), unlabeled)
    )
    ridges = np.array([_INTENSITY_RIDGE if name.startswith(INTENSITY_PREFIXES) else _TEXTURE_RIDGE for name in names])
    is_pixel = np.array([name in PIXEL_CHANNELS for name in names])
    is_fine = np.array([not name.endswith(COARSE_SUFFIXES) for name in names])
    classifiers = (
        lambda: _score_logistic(classes, unlabeled, ridges),
        lambda: _score_student_t([values[is_pixel] for values in classes], unlabeled[is_pixel]),
        lambda: _score_nearest([values[is_fine] for values in classes], unlabeled[is_fine]),
    )
    logits = np.mean([np.log(_apply_softmax(s) + _MIN_PROBABILITY) for s in map_parallel(call, classifiers)], axis=0)
    # Annotators draw as much of a rare class as of a common one, so the class prior comes from the image.
    prior = _apply_softmax(logits).mean(axis=1, keepdims=True)
    return _apply_softmax(_SHARPNESS * (logits + np.log(prior)))


def _subsample_columns(values: np.ndarray, max_count: int) -> np.ndarray:
    return values[:, :: -(-values.shape[1] // max_count)]


def _apply_softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=0))
    return np.asarray(exponentials / exponentials.sum(axis=0))


def _score_logistic(classes: _Classes, unlabeled: np.ndarray, ridges: np.ndarray) -> np.ndarray:
    """Return the logits of a multinomial logistic regression with balanced classes and one ridge per channel."""
    counts = [values.shape[1] for values in classes]
    inputs = np.vstack([np.hstack(classes), np.ones(sum(counts))])
    targets = np.repeat(np.eye(len(classes)), counts, axis=1)
    sample_weights = np.repeat(1 / (len(classes) * np.array(counts)), counts)
    penalty = np.append(ridges, 1e-4)  # nearly none on the bias
    weights = np.zeros((len(classes), len(inputs)))
    for _ in range(_NEWTON_STEPS):
        probabilities = _apply_softmax(weights @ inputs)
        gradient = ((probabilities - targets) * sample_weights) @ inputs.T + weights * penalty
        # Twice the diagonal blocks bound the Hessian, which avoids a system in all classes at once.
        for row, probability, row_gradient in zip(weights, probabilities, gradient):
            hessian = (inputs * (2 * sample_weights * probability * (1 - probability))) @ inputs.T
            row -= np.linalg.solve(hessian + np.diag(penalty), row_gradient)
    return np.asarray(weights[:, :-1].astype(np.float32) @ unlabeled + weights[:, -1:])


def _score_student_t(classes: _Classes, unlabeled: np.ndarray) -> np.ndarray:
    """Return the log-likelihoods under one multivariate Student's t distribution per class."""
    covariances = np.array([np.atleast_2d(np.cov(values, bias=True)) for values in classes])
    covariances += _POOLED_COVARIANCE * (covariances.mean(axis=0) - covariances)
    scores = []
    for values, covariance in zip(classes, covariances + _MIN_VARIANCE * np.eye(len(unlabeled))):
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        distances = ((whitening @ (unlabeled - values.mean(axis=1, keepdims=True))) ** 2).sum(axis=0)
        exponent = (len(unlabeled) + _DEGREES_OF_FREEDOM) / 2
        scores.append(np.log(np.diag(whitening)).sum() - exponent * np.log1p(distances / _DEGREES_OF_FREEDOM))
    return np.array(scores)


def _score_nearest(classes: _Classes, unlabeled: np.ndarray) -> np.ndarray:
    """Return log-likelihoods from the distance to each class's nearest sample, which suit multimodal classes."""
    variances = np.mean([values.var(axis=1, keepdims=True) for values in classes], axis=0) + _IMAGE_VARIANCE
    scale = 1 / np.sqrt(np.float32(len(unlabeled)) * variances)
    queries, distances = unlabeled * scale, []
    for values in classes:
        prototypes = _subsample_columns(values, _MAX_PROTOTYPES) * scale
        products = (-2 * prototypes.T) @ queries
        products += (prototypes**2).sum(axis=0)[:, None]
        distances.append(products.min(axis=0) + (queries**2).sum(axis=0))
    return -_DISTANCE_POWER * np.log(np.array(distances) + _DISTANCE_OFFSET)
