"""The network's input: patches of a frame, rotated and scaled to the anatomy's canonical pose."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fusion_engine.imaging.resampling import resample_volumes


@dataclass(frozen=True, eq=False)
class NetworkExample:
    """One frame with its fused probabilities, for training or prediction."""

    images: np.ndarray  # float32 (modality, z, y, x), scaled to about [0, 1]
    prior: np.ndarray  # float32 (label, z, y, x): the fusion's probabilities
    axes: np.ndarray  # 3×3: each column is one voxel's step along a patch axis, in (z, y, x) indices
    slicewise: bool  # whether patches are 2D
    labels: np.ndarray | None = None  # (z, y, x) label indices; only training reads them
    mask: np.ndarray | None = None  # (z, y, x), True for valid voxels
    known: np.ndarray | None = None  # (z, y, x), True where `labels` are known; None for everywhere
    annotated: np.ndarray | None = None  # bool per label; 0 in `labels` may be any label that is False here

    def apply_mask(self, probabilities: np.ndarray) -> np.ndarray:
        """Return `probabilities` inside `mask`, and `prior` outside it."""
        return probabilities if self.mask is None else np.where(self.mask, probabilities, self.prior)

    def mirror(self, axis: int, opposite_indices: np.ndarray) -> Self:
        """Return the example with the patch axis `axis` reversed, and each label swapped with its opposite."""
        return replace(
            self,
            axes=self.axes * np.where(np.arange(3) == axis, -1, 1),
            prior=self.prior[opposite_indices],
            labels=None if self.labels is None else opposite_indices.astype(self.labels.dtype)[self.labels],
            annotated=None if self.annotated is None else self.annotated[opposite_indices],
        )


@dataclass(frozen=True, eq=False)
class Patch:
    """The geometry of a 3D patch, or of a 2D patch whose two neighbouring slices are additional channels."""

    axes: np.ndarray  # as in `NetworkExample`
    center: np.ndarray  # in the frame's (z, y, x) indices
    shape: tuple[int, ...]
    deformation: np.ndarray | None = None  # (component, z, y, x) in patch voxels, added before `matrix` is applied

    @property
    def matrix(self) -> np.ndarray:
        """The 4×4 transform from the patch's indices to the frame's."""
        matrix, middle = np.eye(4), (np.array(self.shape) - 1) / 2
        matrix[:3, :3], matrix[:3, 3] = self.axes, self.center - self.axes @ middle
        return matrix

    def extract_channels(self, volumes: np.ndarray) -> np.ndarray:
        """Resample (channel, z, y, x) `volumes` on the patch."""
        if (field := self.deformation) is not None:
            field = np.broadcast_to(field, (len(field), *self.shape))
        return resample_volumes(volumes, self.matrix, self.shape, field)

    def extract_images(self, example: NetworkExample) -> np.ndarray:
        return self._extract_slab(example.images) if example.slicewise else self.extract_channels(example.images)

    def extract_priors(self, example: NetworkExample) -> np.ndarray:
        """Return each foreground label's prior and, for a 2D patch, the total foreground prior of both neighbours."""
        priors = self.extract_channels(example.prior[1:])
        return np.concatenate([priors, 1 - self._extract_slab(example.prior[:1])[::2]]) if example.slicewise else priors

    def _extract_slab(self, volumes: np.ndarray) -> np.ndarray:
        """Return three channels per volume: the previous slice, this slice and the next one."""
        slab = Patch(self.axes, self.center, (3, *self.shape[1:]), self.deformation)
        return slab.extract_channels(volumes).reshape(-1, *self.shape)


def make_network_input(images: np.ndarray, priors: np.ndarray) -> np.ndarray:
    return np.concatenate([2 * images - 1, priors])  # training converges much faster on zero-centred images


def count_input_channels(modality_count: int, label_count: int, slicewise: bool) -> int:
    return 3 * modality_count + (label_count - 1) + 2 if slicewise else modality_count + (label_count - 1)
