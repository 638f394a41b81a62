"""The prediction for consecutive slices, at the image's resolution."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fusion_engine.boosting.example import Example
from fusion_engine.boosting.maps.buffer import Shape, round_up
from fusion_engine.boosting.maps.compiled import RUN_LENGTH, upsampling_kernels
from fusion_engine.boosting.prediction.blocks import Tile, scale_slice
from fusion_engine.core.images import get_index_dtype
from fusion_engine.runtime.pool import map_parallel


class Slab(NamedTuple):
    """Consecutive slices of a result."""

    label_indices: np.ndarray  # (z, y, x) label indices
    probabilities: np.ndarray | None  # (label, z, y, x) float32
    mask: np.ndarray | None = None  # False where nothing was predicted
    confidence: np.ndarray | None = None  # (z, y, x) on the working grid: the largest probability, from 0 to 255

    @classmethod
    def allocate(cls, shape: Shape, values: np.ndarray, step: int, probabilities: bool) -> "Slab":
        """Return an uninitialized slab of `shape` (z, y, x) for `fill_tile`."""
        output = np.empty((len(values), *shape), np.float32) if probabilities else None
        confidence = np.empty((shape[0], *(-(-size // step) for size in shape[1:])), np.uint8)
        return cls(np.empty(shape, get_index_dtype(values)), output, None, confidence)

    def to_values(self, values: np.ndarray) -> np.ndarray:
        """Convert label indices to `values`, in the smallest dtype that holds them, with 0 outside the mask."""
        labels = self.label_indices
        if values[-1] != len(values) - 1:
            labels = values.astype(np.min_scalar_type(values[-1]))[labels]
        return labels if self.mask is None else labels * self.mask

    def map_arrays(self, transform: Callable[[np.ndarray], np.ndarray]) -> "Slab":
        """Apply `transform`, which acts on the last three axes, to every array."""
        return Slab(transform(self.label_indices), *(None if a is None else transform(a) for a in self[1:]))

    def fill_tile(self, tile: Tile, coarse: np.ndarray, step: int) -> None:
        """Upsample the (label, z, y, x) probabilities `coarse`, which include the halo, into `tile`."""
        target = (..., scale_slice(tile[0].core, step), scale_slice(tile[1].core, step))
        height, width = self.label_indices[target].shape[1:]
        top, left = (span.inner.start * step for span in tile)
        source = (..., slice(top, top + height), slice(left, left + width))
        shape = (top + height, round_up(left + width, RUN_LENGTH))

        def upsample_slice(z: int) -> None:
            label_indices = np.empty(shape, np.uint16)
            rows = np.empty((2, len(coarse), shape[1]), np.float32)
            fine = np.empty((0 if self.probabilities is None else len(coarse), *shape), np.float32)
            upsampling_kernels.upsample_argmax(np.ascontiguousarray(coarse[:, z]), step, rows, label_indices, fine)
            self.label_indices[z][target] = label_indices[source]
            if self.probabilities is not None:
                self.probabilities[:, z][target] = fine[source]
            if self.confidence is not None:
                largest = coarse[:, z, tile[0].inner, tile[1].inner].max(axis=0)
                self.confidence[z, tile[0].core, tile[1].core] = 255 * largest + 0.5

        map_parallel(upsample_slice, range(coarse.shape[1]))

    def apply_mask(self, part: Example, values: np.ndarray) -> "Slab":
        """Set the voxels outside `part.mask` or `part.valid` to the prior or, without one, to background."""
        masks = [mask for mask in (part.mask, part.valid) if mask is not None]
        if not masks:
            return self
        outside = ~np.logical_and.reduce(masks)
        if self.probabilities is not None:
            background = (values == 0).reshape(-1, 1, 1, 1)
            fallback = background if part.prior is None else part.prior
            np.copyto(self.probabilities, fallback, where=outside)
        if part.prior is None:
            self.label_indices[outside] = 0
            return self._replace(mask=~outside)
        np.copyto(self.label_indices, part.prior.argmax(axis=0), "unsafe", outside)
        return self


def concatenate_slabs(slabs: Sequence[Slab]) -> Slab:
    if len(slabs) == 1:
        return slabs[0]
    if any(slab.mask is not None for slab in slabs):
        slabs = [s._replace(mask=np.ones(s.label_indices.shape, bool)) if s.mask is None else s for s in slabs]
    label_indices, *others = zip(*slabs)
    rest = (None if parts[0] is None else np.concatenate(parts, axis=-3) for parts in others)
    return Slab(np.concatenate(label_indices), *rest)
