"""Compute the feature maps that a model's first level tests most often."""

from dataclasses import replace

import numpy as np

from fusion_engine.boosting.maps.feature_bank import FeatureExtractor
from fusion_engine.boosting.model.model import Model, create_initial_estimates

# Stored calibrations depend on these three.
_MAP_COUNT, _MAX_CLASSIFIERS = 32, 4  # bound the time
_STRIDE = 4  # neighbouring pixels of a map are redundant


def compute_learned_features(model: Model, planes: np.ndarray) -> np.ndarray:
    """Return (feature, y, x) uint8 maps of (channel, y, x) `planes`, which are normalised by `model.scale`."""
    extractors = select_learned_features(model)
    required = {volume for extractor in extractors for volume, _ in extractor.sources if volume < model.channels.count}
    volumes = model.channels.compute_volumes(planes[:, None], model.scale, required=required)
    volumes += create_initial_estimates(None, volumes[0].shape, len(model.values), model.channels.step, True)
    buffers = [extractor.compute_maps(volumes, slice(0, 1)) for extractor in extractors]
    pairs = ((buffer, index) for buffer, e in zip(buffers, extractors) for index in e.feature_offsets[:, 0])
    return np.array([buffer[index][0, ::_STRIDE, ::_STRIDE] for buffer, index in pairs])


def select_learned_features(model: Model) -> list[FeatureExtractor]:
    """Return an extractor per classifier, of the maps that have the most tree nodes, at no offset."""
    extractors = [node.classifier.extractor for node in model.levels[0].nodes[:_MAX_CLASSIFIERS]]
    selected = []
    for extractor in extractors:
        indices, node_counts = np.unique(extractor.feature_offsets[..., 0], return_counts=True)
        indices = indices[np.argsort(-node_counts, kind="stable")[: _MAP_COUNT // len(extractors)]]
        selected.append(replace(extractor, feature_offsets=np.outer(indices, [1, 0, 0])))
    return selected
