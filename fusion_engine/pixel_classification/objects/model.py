"""What a model stores about its training objects, and the classes that `train --instances` learns."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusion_engine.boosting.prediction.slab import Slab
from fusion_engine.io.archive import require_valid
from fusion_engine.runtime.validation import is_positive

BACKGROUND, INTERIOR, BOUNDARY = range(3)  # the label values that the learner of an instance model predicts
OBJECT_VALUES = np.arange(2)  # the label values that such a model reports
DEFAULT_NECK_RATIO = 0.8  # the best on held-out U2OS and NIH-3T3 training images; above it, noise divides objects


@dataclass(frozen=True)
class ObjectModel:
    """The parameters of object separation. Widths and areas are in pixels of the training pixel size."""

    boundary_width: float = 0  # of the BOUNDARY class; 0 if the learner predicts ordinary labels
    neck_ratio: float = DEFAULT_NECK_RATIO  # a neck narrower than this fraction of the thinner part divides a region
    min_areas: dict[int, float] = field(default_factory=dict)  # by label value; without one, it is chosen per frame
    slice_step: float | None = None  # the slice spacing in pixels at which the training objects are round

    @property
    def has_boundaries(self) -> bool:
        """Whether the learner predicts BACKGROUND, INTERIOR and BOUNDARY."""
        return self.boundary_width > 0

    def to_dict(self) -> dict[str, Any]:
        return {
            "boundaries": self.boundary_width,
            "neck_ratio": self.neck_ratio,
            "min_areas": list(self.min_areas.items()),
            "slice_step": self.slice_step,
        }

    @classmethod
    def from_dict(cls, entry: dict[str, Any] | None) -> "ObjectModel":
        """Validate a result of `to_dict`, under `wrap_read_errors`. None stands for a model without that data."""
        if entry is None:
            return cls()
        min_areas, slice_step = {int(value): float(area) for value, area in entry["min_areas"]}, entry["slice_step"]
        require_valid(is_positive(entry["neck_ratio"]) and entry["neck_ratio"] <= 1, "neck ratio")
        require_valid(all(0 <= area < math.inf for area in min_areas.values()), "minimum object areas")
        require_valid(slice_step is None or is_positive(slice_step), "slice step")
        require_valid(0 <= entry["boundaries"] < math.inf, "boundary width")
        return cls(float(entry["boundaries"]), entry["neck_ratio"], min_areas, slice_step)

    def get_label_values(self, learned_values: np.ndarray) -> np.ndarray:
        """Return the label values that the model reports, given those that its learner predicts."""
        return OBJECT_VALUES if self.has_boundaries else learned_values

    def merge_boundaries(self, slab: Slab, learned_values: np.ndarray) -> Slab:
        """Convert a slab of the learner to one that indexes `get_label_values`."""
        if not self.has_boundaries:
            return slab
        probabilities = slab.probabilities
        if probabilities is not None:
            foreground = np.minimum(probabilities[learned_values != BACKGROUND].sum(axis=0), 1)
            probabilities = np.stack([1 - foreground, foreground])
        return Slab((slab.to_values(learned_values) != BACKGROUND).view(np.uint8), probabilities, slab.mask)
