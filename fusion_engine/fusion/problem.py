"""The input of every fusion method."""

from dataclasses import dataclass

import numpy as np

from fusion_engine.core.geometry import Spacing


@dataclass(frozen=True, eq=False)
class FusionProblem:
    """A target and atlases on one grid, as C-contiguous arrays. Thick slices run along z."""

    target: np.ndarray  # float32 (modality, z, y, x)
    atlases: np.ndarray  # float32 (atlas, modality, z, y, x)
    labels: np.ndarray  # uint8 or uint16 label indices (atlas, z, y, x)
    n_labels: int
    spacing: Spacing
    mask: np.ndarray | None = None  # bool (z, y, x); voxels outside it get label 0
    known: np.ndarray | None = None  # bool (atlas, z, y, x): where each atlas is labelled; None for everywhere
    annotated: np.ndarray | None = None  # bool (atlas, label): the labels that each annotates; None for all
    # Set by `partial/encoding.py`: bool (set, label). The last len(label_sets) of the `n_labels` indices then mean
    # "one of the labels in this set". Every set contains label 0, and the last contains all labels.
    label_sets: np.ndarray | None = None
    slicewise: bool | None = None  # whether patches lie within slices by default; None follows `spacing`

    @property
    def is_partial(self) -> bool:
        """Whether some atlas leaves a voxel or a foreground label unannotated."""
        lacks_labels = self.annotated is not None and not self.annotated[:, 1:].all()
        return lacks_labels or (self.known is not None and not self.known.all())
