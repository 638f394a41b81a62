"""Score a prediction against its truth, which is interpreted as the training labels were."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fusion_engine.boosting.prediction.slab import Slab
from fusion_engine.core.images import LabelMap, Scan
from fusion_engine.core.label_matching import Annotation, match_labels
from fusion_engine.imaging.overlap import compute_jaccard
from fusion_engine.pixel_classification.model import PixelModel


def compute_mean_jaccard(model: PixelModel, frames: Sequence[Scan], result: Slab) -> float:
    """Return the mean Jaccard index of the nonzero labels of each of an image's `frames`, averaged over them.

    `result` holds the slices of all frames. A frame without such labels scores 1.
    """
    parts = np.split(np.arange(len(result.label_indices)), len(frames))
    slabs = (result.map_arrays(partial(np.take, indices=part, axis=-3)) for part in parts)
    return float(np.mean([_score_frame(model, scan, slab) for scan, slab in zip(frames, slabs)]))


def _score_frame(model: PixelModel, scan: Scan, result: Slab) -> float:
    assert scan.labels
    classes = LabelMap(np.zeros((1, 1, 1), np.uint8), np.union1d(model.classes, [0]), scan.grid, "the model")
    annotations = [
        Annotation(replace(classes, names=model.label_names)),
        Annotation(scan.labels, scan.annotated_values, scan.annotated_names),
    ]
    labels, annotated_values, _ = match_labels(annotations)[1]
    masks = [mask for mask in (scan.mask, result.mask) if mask is not None]
    scored = np.logical_and.reduce(masks) if masks else ...
    truth, predicted = labels.to_values()[scored], result.to_values(model.classes)[scored]
    if model.has_merged_instances:
        truth = np.minimum(truth, 1)
    values = [v for v in np.union1d(truth, predicted) if v and (annotated_values is None or v in annotated_values)]
    pairs = [(truth == value, predicted == value) for value in values]
    return float(np.mean([compute_jaccard((a & b).sum(), a.sum(), b.sum()) for a, b in pairs] or 1.0))
