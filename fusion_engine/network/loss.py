"""The training loss: cross-entropy minus the soft Dice."""

import numpy as np

_DICE_SMOOTHING_DIVISOR = 100  # the pixel count over it is added to the denominator, for labels that a batch lacks
_MIN_BACKGROUND_PROBABILITY = 1e-30  # avoids a division by 0 where the softmax underflows


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of (item, label, z, y, x) `logits` over the labels."""
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def compute_loss_gradient(
    probabilities: np.ndarray, truth: np.ndarray, annotated: np.ndarray, pixel_count: float | None = None
) -> np.ndarray:
    """Differentiate cross-entropy minus the mean foreground soft Dice with respect to the logits.

    `probabilities` and `truth` are (item, label, z, y, x). A pixel's weight is the sum of its `truth` over the labels.
    Where the (item, label) `annotated` is False, the label is part of the item's label 0: the cross-entropy is that
    of their total probability, and the item does not count in the label's Dice. The cross-entropy is divided by
    `pixel_count`, which defaults to all pixels.
    """
    weighted = probabilities * truth.sum(axis=1, keepdims=True)
    scored, posteriors, is_annotated = weighted, truth, annotated[..., None, None, None]
    if not annotated.all():
        fractions = np.where(is_annotated, 0, probabilities)
        fractions[:, 0] = probabilities[:, 0] + _MIN_BACKGROUND_PROBABILITY
        posteriors = truth[:, :1] * (fractions / fractions.sum(axis=1, keepdims=True))
        posteriors[:, 1:] += truth[:, 1:]
        scored = weighted * is_annotated
    axes, label_count = (0, 2, 3, 4), probabilities.shape[1]
    pixel_count = pixel_count or probabilities.size / label_count
    sizes = (scored + truth).sum(axes, keepdims=True) + pixel_count / _DICE_SMOOTHING_DIVISOR
    dice = 2 * (scored * truth).sum(axes, keepdims=True) / sizes
    dice_gradient = (dice - 2 * truth) / ((label_count - 1) * sizes)
    dice_gradient[:, 0] = dice_gradient[~annotated] = 0
    dice_logit_gradient = weighted * (dice_gradient - (dice_gradient * probabilities).sum(axis=1, keepdims=True))
    return (weighted - posteriors) / pixel_count + dice_logit_gradient
