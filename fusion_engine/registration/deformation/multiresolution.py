"""Coarse-to-fine registration of many moving images to one fixed image."""

from collections.abc import Sequence

import numpy as np

from fusion_engine.registration.deformation.dense import DenseOptimizer
from fusion_engine.registration.deformation.ffd import SplineOptimizer
from fusion_engine.registration.deformation.pyramid import Level, build_pyramid, resize_fields, resize_to_levels
from fusion_engine.registration.deformation.schedule import DenseStage, select_stages
from fusion_engine.registration.settings import DEFAULT_SETTINGS, RegistrationSettings
from fusion_engine.runtime.buffers import round_up
from fusion_engine.runtime.pool import map_chunks

type _Optimizers = Sequence[DenseOptimizer | SplineOptimizer]

_CHUNK_VOXELS = 200_000  # enough to amortize Python's overhead, and few enough to balance the threads
_GUIDED_LEVELS = 2  # the fields are already close, so coarser levels are not repeated


def compute_chunk_size(level: Level) -> int:
    """Return how many images one task processes. It does not affect results."""
    return max(_CHUNK_VOXELS // level.weight.size, 1)


class PyramidRegistration:
    """One optimizer per pyramid level, shared by all moving images. See `pyramid` for the array shapes."""

    def __init__(
        self,
        levels: list[Level],
        settings: RegistrationSettings = DEFAULT_SETTINGS,
        for_fusion: bool = True,
        batch_size: int = 1,
    ) -> None:
        self._optimizers = [
            DenseOptimizer(level, stage, batch_size > 1)
            if isinstance(stage, DenseStage)
            else SplineOptimizer(level, stage)
            for level, stage in zip(levels, select_stages(settings, levels, for_fusion))
        ]
        self.half_level, self._batch_size = levels[-2], batch_size

    def register_coarse(self, images: np.ndarray) -> np.ndarray:
        """Register `images` from the identity, and return their fields at half resolution."""
        coarsest = self._optimizers[0].level
        zero_fields = np.zeros((len(images), coarsest.dimensions, *coarsest.shape), np.float32)
        return self._optimize_levels(self._optimizers[:-1], images, zero_fields)

    def register_guided(self, images: np.ndarray, fields: np.ndarray, consensus: np.ndarray) -> np.ndarray:
        """Refine half-resolution `fields`, also matching the label embedding in `images` to `consensus`."""
        return self._optimize_levels(self._optimizers[:-1][-_GUIDED_LEVELS:], images, fields, consensus)

    def register_fine(self, images: np.ndarray, fields: np.ndarray) -> np.ndarray:
        """Upsample half-resolution `fields`, and refine them at full resolution."""
        return self._optimize_levels(self._optimizers[-1:], images, fields)

    def _optimize_levels(
        self, optimizers: _Optimizers, images: np.ndarray, fields: np.ndarray, consensus: np.ndarray | None = None
    ) -> np.ndarray:
        """Run `optimizers` in order, starting from `fields`, and return the fields at the last one's level."""
        levels = [optimizer.level for optimizer in optimizers]
        if consensus is None:
            embeddings = [np.empty((0, *level.shape), np.float32) for level in levels]
        else:
            embeddings = resize_to_levels(consensus, levels)

        def optimize_chunk(start: int, stop: int) -> np.ndarray:
            chunk = fields[start:stop]
            for optimizer, moving, embedding in zip(
                optimizers, resize_to_levels(images[start:stop], levels), embeddings
            ):
                chunk = resize_fields(chunk, optimizer.level.shape)
                optimizer.optimize_fields(moving, chunk, embedding)
            return chunk

        chunk_size = round_up(compute_chunk_size(levels[-1]), self._batch_size)
        return concatenate_chunks(map_chunks(optimize_chunk, len(images), chunk_size), 0)


def compute_dense_fields(fixed: np.ndarray, weight: np.ndarray, images: np.ndarray, slicewise: bool) -> np.ndarray:
    """Register each of the standardised `images` independently to `fixed`, which is on the same grid."""
    registration = PyramidRegistration(build_pyramid(fixed, weight, slicewise), for_fusion=False)
    return registration.register_fine(images, registration.register_coarse(images))


def concatenate_chunks(chunks: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Concatenate `chunks`. A single chunk, as a large volume gives, is not copied."""
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks, axis)
