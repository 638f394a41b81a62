"""The segmentation of a frame and of a target, and their conversion to maps on the target's grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fusion_engine.core.geometry import Box, Grid
from fusion_engine.core.images import LabelMap
from fusion_engine.core.orientation import find_canonical_reordering
from fusion_engine.core.probabilities import Probabilities
from fusion_engine.runtime.errors import UsageError

if TYPE_CHECKING:
    from fusion_engine.multiatlas.quality import QualityMetrics


@dataclass(frozen=True, eq=False)
class Segmentation:
    """One frame's label probabilities inside a bounding box. Its methods return (z, y, x) maps on `grid`."""

    probabilities: Probabilities  # of the voxels in `box`; all others are background
    box: Box  # in the canonical orientation
    grid: Grid  # the target's, in its original orientation
    label_values: np.ndarray
    quality_metrics: "QualityMetrics | None" = None

    def get_labels(self) -> LabelMap:
        return LabelMap(self._embed_in_grid(self.probabilities.label_indices, 0), self.label_values, self.grid)

    def get_probability(self, label_value: int) -> np.ndarray:
        if label_value not in self.label_values:
            available = ", ".join(map(str, self.label_values))
            raise UsageError(f"the atlases have no label {label_value}; their labels are {available}")
        index = int(np.searchsorted(self.label_values, label_value))
        return self._embed_in_grid(self.probabilities.to_label_probability(index), int(index == 0))

    def get_uncertainty(self) -> np.ndarray:
        """Return 1 minus the probability of each voxel's predicted label."""
        return self._embed_in_grid(1 - self.probabilities.to_confidence_map(), 0)

    def pad_to_box(self, box: Box) -> Self:
        """Return the same segmentation stored in `box`, which must contain `self.box`."""
        labels, votes = self.probabilities.label_indices, self.probabilities.votes
        padding = [(old.start - new.start, new.stop - old.stop) for old, new in zip(self.box, box)]
        padded, coordinates = np.pad(labels, padding), np.unravel_index(votes.voxels, labels.shape)
        shifted = [coordinate + before for coordinate, (before, _) in zip(coordinates, padding)]
        voxels = np.ravel_multi_index(shifted, padded.shape).astype(votes.voxels.dtype)
        return replace(self, probabilities=Probabilities(padded, votes._replace(voxels=voxels)), box=box)

    def _embed_in_grid(self, cropped: np.ndarray, fill_value: int) -> np.ndarray:
        order = find_canonical_reordering(self.grid)
        volume = np.full(order.grid.shape, fill_value, cropped.dtype)
        volume[self.box] = cropped
        return order.restore_array(volume)


class StructureResult(NamedTuple):
    """The size and quality status of one label of a target. The fields are the columns of structures.csv."""

    label: int
    name: str  # empty if the label has none
    volume_ml: float  # of a cine: at ED
    predicted_dice: float | None
    status: str = "ok"
    message: str = ""


@dataclass(frozen=True, eq=False)
class TargetResult:
    """All frames of one target, with its quality status. Maps are (z, y, x), or (frame, z, y, x) for a cine."""

    frames: Sequence[Segmentation]
    status: str = "ok"
    message: str = ""
    columns: dict[str, Any] = field(default_factory=dict)  # further columns of summary.csv
    structures: Sequence[StructureResult] = ()  # one per label of the atlases but 0, by label value

    def get_labels(self) -> np.ndarray:
        return self._stack_frames(lambda frame: frame.get_labels().to_values())

    def get_probability(self, label_value: int) -> np.ndarray:
        return self._stack_frames(lambda frame: frame.get_probability(label_value))

    def get_uncertainty(self) -> np.ndarray:
        return self._stack_frames(Segmentation.get_uncertainty)

    def _stack_frames(self, get_map: Callable[[Segmentation], np.ndarray]) -> np.ndarray:
        maps = list(map(get_map, self.frames))
        return maps[0] if len(maps) == 1 else np.stack(maps)
