"""Train on the strokes of an annotation session after each one, and predict the plane in view."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.intensity import estimate_intensity_scale, sample_intensities
from fusion_engine.boosting.model.model import Model
from fusion_engine.boosting.prediction.blocks import Span
from fusion_engine.boosting.prediction.passes import predict_example
from fusion_engine.boosting.settings import BoostSettings
from fusion_engine.boosting.training.strokes import FeatureCache
from fusion_engine.boosting.training.trainer import train_on_strokes
from fusion_engine.core.images import get_index_dtype
from fusion_engine.runtime.errors import InputError, UsageError
from fusion_engine.runtime.pool import use_thread_budget

type Plane = tuple[np.ndarray, np.ndarray]  # a (channel, y, x) image, and its (y, x) strokes with 0 where unpainted


class Preview:
    """The classifier that `train` fits to few strokes. It keeps the feature channels of the painted tiles.

    With `normalise`, each plane is scaled by its own intensity statistics, as suits the frames of a time-lapse.
    Without it, all are scaled by those of the painted planes, as suits the slices of a stack.
    """

    def __init__(self, normalise: bool = True) -> None:
        self._settings, self._cache = BoostSettings(normalise=normalise), FeatureCache()
        self._model: Model | None = None

    def fit_strokes(self, planes: Mapping[Hashable, Plane]) -> np.ndarray:
        """Train on the painted `planes`, and return the stroke values that are the classes, in ascending order.

        A key's `repr` must identify the plane's pixels for the lifetime of this object. InputError is raised if the
        strokes have fewer than two classes.
        """
        masks = {key: strokes != 0 for key, (_, strokes) in planes.items()}
        painted = {key: planes[key][1][mask] for key, mask in masks.items() if mask.any()}
        values = np.unique(np.concatenate([np.zeros(0, np.int64), *painted.values()])).astype(np.int64)
        if len(values) < 2:
            raise InputError(f"the strokes have {len(values)} class(es); paint at least two")
        examples = []
        for key, stroke_values in painted.items():
            indices = np.zeros(masks[key].shape, get_index_dtype(values))
            indices[masks[key]] = np.searchsorted(values, stroke_values)
            examples.append(
                replace(_to_example(planes[key][0], repr(key)), labels=indices[None], mask=masks[key][None])
            )
        self._model = train_on_strokes(examples, values, self._settings, self._cache)
        return values

    def predict_plane(self, image: np.ndarray, box: tuple[slice, slice] | None = None) -> np.ndarray:
        """Return the (class, y, x) probabilities of a (channel, y, x) `image`, or of the rows and columns in `box`."""
        if (model := self._model) is None:
            raise UsageError("predict_plane needs a call of fit_strokes first")
        example, step = _to_example(image, "the plane in view"), model.channels.step
        if model.settings.normalise:  # by the whole plane, so that the result does not depend on `box`
            scale = estimate_intensity_scale([sample_intensities(*example.get_slice(0))])
            model.check_example(example)
            model = replace(model, scale=scale, settings=replace(model.settings, normalise=False))
        halo = step * int(model.receptive_radius[1] + 1)
        rows, columns = (
            Span.from_core(slice(*axis.indices(size)[:2]), halo, size, step)
            for axis, size in zip(box or (slice(None),) * 2, image.shape[1:])
        )
        with use_thread_budget():
            result = predict_example(model, example.crop((slice(None), rows.outer, columns.outer)))
        assert result.probabilities is not None
        return result.probabilities[:, 0, rows.inner, columns.inner]


def _to_example(image: np.ndarray, name: str) -> Example:
    """Convert a (channel, y, x) image, with the median in place of its non-finite pixels."""
    if image.ndim != 3:
        raise InputError(f"{name} must be (channel, y, x), but has shape {image.shape}")
    if image.dtype.kind != "f" or (valid := np.isfinite(image).all(axis=0)).all():
        return Example(image[:, None], name=name)
    medians = np.median(image[:, valid], axis=1)[:, None, None] if valid.any() else 0
    return Example(np.where(valid, image, medians)[:, None], name=name, valid=valid[None])
