"""The operations that differ between the two learners, KernelBoost and the network.

Both have `values`, `scale`, `modalities`, `channel_count`, `receptive_radius` (in working pixels), `check_example`,
and `settings` with `step`, `neighbours`, `normalise` and `augment`.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.buffer import Shape
from fusion_engine.boosting.maps.features import SUPERPIXEL_BLOCK
from fusion_engine.boosting.model.learned_features import compute_learned_features, select_learned_features
from fusion_engine.boosting.model.model import Model
from fusion_engine.boosting.prediction import passes
from fusion_engine.boosting.prediction.slab import Slab, concatenate_slabs
from fusion_engine.pixel_classification.unet import prediction
from fusion_engine.pixel_classification.unet.model import NetworkModel

type Learner = Model | NetworkModel


def predict_slabs(
    learner: Learner,
    read: passes.ReadSlices,
    shape: Shape,
    probabilities: bool,
    reverse: bool = False,
    scratch: Path | None = None,
) -> Iterator[Slab]:
    """Yield the result for an image of `shape` (z, y, x), whose slices `read(start, stop)` returns.

    `reverse` yields the last slab first. `scratch` is the directory for KernelBoost's score maps.
    """
    if isinstance(learner, NetworkModel):
        return prediction.predict_slabs(learner, read, shape, probabilities, reverse)
    return passes.predict_slabs(learner, read, shape, probabilities, reverse, scratch)


def fix_intensity_scale(learner: Learner, scale: np.ndarray) -> Learner:
    """Return `learner` for a part of an image whose (channel, 2) intensity center and spread are `scale`."""
    if not learner.settings.normalise:
        return learner
    return replace(learner, scale=scale, settings=replace(learner.settings, normalise=False))  # type: ignore[arg-type]


def compute_features(learner: Learner, planes: np.ndarray) -> np.ndarray:
    """Return (feature, y, x) learned features of (channel, y, x) `planes`, on a coarse grid.

    `learner` must have a fixed intensity scale. The planes also stand in for their neighbouring slices.
    """
    if isinstance(learner, NetworkModel):
        return prediction.compute_features(learner, Example(planes[:, None]))
    return compute_learned_features(learner, planes)


def count_features(learner: Learner) -> int:
    """Return the number of maps of `compute_features`."""
    if isinstance(learner, NetworkModel):
        return learner.network.layout.widths[:2][-1]
    return sum(len(extractor.feature_offsets) for extractor in select_learned_features(learner))


def get_block_geometry(learner: Learner) -> tuple[list[int], list[int]]:
    """Return the (z, y, x) halo and origin alignment, in image pixels, that give a block the whole image's result."""
    if isinstance(learner, NetworkModel):
        alignment = np.array(learner.network.layout.alignment)
    else:
        alignment = np.array([1, 2 * SUPERPIXEL_BLOCK, 2 * SUPERPIXEL_BLOCK])
    steps = np.array([1, learner.settings.step, learner.settings.step])
    halo = learner.receptive_radius + alignment - 1 + (0, 1, 1)  # 1 for the interpolation
    return (halo * steps).tolist(), (alignment * steps).tolist()


def predict_example(learner: Learner, example: Example, probabilities: bool = True) -> Slab:
    """Predict an image in memory, and return the result as one slab."""
    slabs = predict_slabs(learner, example.crop_slices, example.channels.shape[1:], probabilities)
    return concatenate_slabs(list(slabs))
