"""Deformable registration of all selected atlases to one target.

All atlases are first registered at half resolution. Their consensus labels at that resolution select among each
atlas's candidate slices, and may guide a second registration. Each field is then refined at full resolution.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusion_engine.imaging.intensity import estimate_deciles, match_deciles, standardize_in_place
from fusion_engine.imaging.resampling import resize_grid
from fusion_engine.registration.atlases import AlignedAtlas, Displacement
from fusion_engine.registration.deformation.consensus import (
    append_label_embedding,
    compute_consensus,
    impute_label_embedding,
)
from fusion_engine.registration.deformation.dense import select_batch_size
from fusion_engine.registration.deformation.multiresolution import PyramidRegistration, concatenate_chunks
from fusion_engine.registration.deformation.pyramid import Level, build_pyramid
from fusion_engine.registration.deformation.slice_candidates import compute_slice_shifts
from fusion_engine.registration.region import make_registration_grid
from fusion_engine.registration.settings import RegistrationSettings
from fusion_engine.registration.target import TargetCrop
from fusion_engine.registration.transforms import Deformation
from fusion_engine.runtime.pool import map_parallel


class _Candidates(NamedTuple):
    """Each atlas at half resolution, for each of its slice shifts."""

    images: np.ndarray  # (atlas, candidate, modality, z, y, x), histogram-matched
    labels: np.ndarray  # (atlas, candidate, z, y, x)
    known: np.ndarray  # as `labels`


class GroupwiseDeformation:
    """Registers all atlases at half resolution on construction, and each at full resolution on demand.

    `compute_deformations` is most efficient for `batch_size` atlases, which is at most `max_batch_size`.
    """

    def __init__(
        self, target: TargetCrop, atlases: Sequence[AlignedAtlas], settings: RegistrationSettings, max_batch_size: int
    ) -> None:
        self._grid = make_registration_grid(target, atlases, settings)
        self._atlases, self._settings = atlases, settings
        self._refine = settings.should_refine(target.slicewise) and len(atlases) > 1
        self._levels = build_pyramid(*target.make_fixed_image(self._grid.shape), target.slicewise)
        self._lane_count = select_batch_size(self._levels[-1], min(len(atlases), max_batch_size))
        self.batch_size = min(self._lane_count, max_batch_size)
        self._registration = PyramidRegistration(self._levels, settings, batch_size=self._lane_count)
        level = self._registration.half_level
        shifts = np.array([compute_slice_shifts(self._grid, level, aligned) for aligned in atlases])
        candidates = self._resample_candidates(shifts, level)
        selected, fields = zip(*map_parallel(lambda block: self._register_block(block, candidates), level.blocks))
        self._shifts = np.take_along_axis(shifts, np.stack(selected, axis=1)[:, None], 1)[:, 0]
        self._coarse_fields = concatenate_chunks(fields, 2)

    def compute_deformations(self, start: int, stop: int) -> list[Deformation]:
        """Register the atlases from `start` to `stop` at full resolution."""
        shifts = self._shifts[start:stop] if self._registration.half_level.slicewise else [None] * (stop - start)

        def resample_atlas(index: int) -> np.ndarray:
            images = self._atlases[start + index].resample_images(self._grid, Displacement(slice_shifts=shifts[index]))
            return standardize_in_place(images)[None]

        images = concatenate_chunks(map_parallel(resample_atlas, range(stop - start)), 0)
        fields = self._registration.register_fine(images, self._coarse_fields[start:stop])
        return [Deformation(self._grid, field, atlas_shifts) for field, atlas_shifts in zip(fields, shifts)]

    def _resample_candidates(self, shifts: np.ndarray, level: Level) -> _Candidates:
        """Return the candidates at `level` for the (atlas, candidate, z) slice `shifts`."""
        grid = resize_grid(self._grid, level.shape)
        images = np.empty((*shifts.shape[:2], *level.fixed.shape), np.float32)
        labels = np.empty((*shifts.shape[:2], *level.shape), self._atlases[0].atlas.labels.dtype)
        known = np.empty(labels.shape, bool)
        valid_indices = np.flatnonzero(level.weight >= level.weight.max() / 2)
        target_deciles = [estimate_deciles(fixed.take(valid_indices)) for fixed in level.fixed]

        def resample_atlas(index: int) -> None:
            aligned, displacement = self._atlases[index], Displacement(slice_shifts=shifts[index])
            labels[index] = aligned.resample_annotations(grid, displacement)
            known[index] = aligned.resample_known(grid, displacement)
            for modality, candidates in enumerate(aligned.resample_images(grid, displacement)):
                match_deciles(candidates, estimate_deciles(candidates[0].take(valid_indices)), target_deciles[modality])
                candidates.clip(-1, 1, out=images[index, :, modality])

        map_parallel(resample_atlas, range(len(images)))
        return _Candidates(images, labels, known)

    def _register_block(self, block: slice, candidates: _Candidates) -> tuple[np.ndarray, np.ndarray]:
        """Return each atlas's selected candidate for the slices in `block`, and its half-resolution field."""
        levels = [level.extract_block(block) for level in self._levels]
        registration = PyramidRegistration(levels, self._settings, batch_size=self._lane_count)
        in_block = [array[..., block, :, :] for array in candidates]
        label_sets = [aligned.atlas.annotated_indices for aligned in self._atlases]
        if len(set(label_sets)) == 1:
            return self._register_group(registration, _Candidates(*in_block))
        # A consensus of atlases that annotate different labels would count unannotated labels as background.
        groups = [[i for i, other in enumerate(label_sets) if other == key] for key in dict.fromkeys(label_sets)]
        results = [self._register_group(registration, _Candidates(*(a[group] for a in in_block))) for group in groups]
        selected, fields = (np.concatenate(parts)[np.argsort(np.concatenate(groups))] for parts in zip(*results))
        return selected, fields

    def _register_group(
        self, registration: PyramidRegistration, candidates: _Candidates
    ) -> tuple[np.ndarray, np.ndarray]:
        """Do as `_register_block` does, for the `candidates` of atlases that annotate the same labels."""
        atlas_count, candidate_count = candidates.labels.shape[:2]
        images, labels, known = map(_flatten_candidates, candidates)
        is_partial = not known.all()
        fields = registration.register_coarse(images)
        if candidate_count == 1 and not self._refine:
            return np.zeros(atlas_count, int), fields
        images = append_label_embedding(images, labels, registration.half_level)
        consensus, distances = compute_consensus(images, fields, registration.half_level, known if is_partial else None)
        selected = distances.reshape(atlas_count, candidate_count).argmin(axis=1)
        if is_partial and self._refine:
            impute_label_embedding(images, fields, consensus, known)
        if candidate_count > 1:
            indices = candidate_count * np.arange(atlas_count) + selected
            images, fields = images[indices], fields[indices]
        return selected, registration.register_guided(images, fields, consensus) if self._refine else fields


def _flatten_candidates(candidates: np.ndarray) -> np.ndarray:
    """Reshape (atlas, candidate, ...) to (item, ...)."""
    return np.ascontiguousarray(candidates).reshape(-1, *candidates.shape[2:])
