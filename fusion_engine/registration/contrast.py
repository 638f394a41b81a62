"""Adapt to a target whose contrast differs from the atlases', as T2 does from T1. See docs/methods/initialization.md.

An inverted target is negated. Otherwise the anatomy is located by its edges alone, a map from the atlases'
intensities to the target's is learned there, and the atlases are converted with it. Only the first modality is adapted.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fusion_engine.core.geometry import compute_index_matrix
from fusion_engine.core.images import Image, LabelMap, Scan
from fusion_engine.imaging.intensity import estimate_deciles, estimate_robust_range, match_deciles, sample_voxels
from fusion_engine.imaging.resampling import resample_labels
from fusion_engine.imaging.smoothing import smooth_gaussian
from fusion_engine.registration.atlases import MAX_QUANTIZED, NO_DISPLACEMENT, AlignedAtlas, Atlas
from fusion_engine.registration.deformation.groupwise import GroupwiseDeformation
from fusion_engine.registration.initialization.model import (
    MIN_INITIALIZATION_SCORE,
    InitialTransforms,
    find_initial_transforms,
    prepare_initialization,
)
from fusion_engine.registration.pipeline import AtlasSet
from fusion_engine.registration.region import compute_label_box
from fusion_engine.registration.selection import select_atlases
from fusion_engine.registration.settings import RegistrationSettings
from fusion_engine.registration.target import crop_target
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import map_parallel

log = logging.getLogger(__name__)

_CLEAR_SCORE = 0.8  # an initial alignment that scores this has found the anatomy
_MIN_INVERSION_RATIO = 1.15  # by which negating the target must raise the score
_MIN_CONVERTED_SCORE, _MIN_CONVERTED_RATIO = 0.85, 1.1  # of converted atlases: absolute, and to the original ones'
# The fraction of an intensity map's variance that no rising map explains. Histogram matching finds any rising map.
_MAX_RESIDUAL = 0.15
_TEMPLATE_ATLASES, _FITTED_ATLASES = 12, 4  # bound the cost of the first alignments, and of fitting the map
_BIN_COUNT, _BIN_SIGMAS = 40, (0, 0, 0.7)
_LABEL_WEIGHT = 2  # of all labelled voxels together, against all voxels: a map may fold only in a small organ
_MAX_BLANK_VALUE = MAX_QUANTIZED // 10  # skull stripping assumes a dark background
_DECILE_BINS = np.linspace(1.5, _BIN_COUNT - 2.5, 11).tolist()  # the bins hold about equal numbers of voxels


class _IntensityMap(NamedTuple):
    """The target's mean intensity in each bin of the atlases' intensities."""

    levels: np.ndarray
    counts: np.ndarray

    @property
    def residual(self) -> float:
        """The fraction of the variance of `levels` that is left by a rising map between their two envelopes."""
        rising = (np.maximum.accumulate(self.levels) + np.minimum.accumulate(self.levels[::-1])[::-1]) / 2
        variances = np.cov(self.levels - rising, self.levels, aweights=self.counts).diagonal()
        return float(variances[0] / variances[1])


@dataclass(frozen=True, eq=False)
class Contrast:
    """How a target and the atlases are brought to one contrast. The default leaves both unchanged."""

    is_inverted: bool = False  # the target is negated
    atlas_set: AtlasSet | None = None  # the atlases in the target's contrast


SAME_CONTRAST = Contrast()


def negate_scan(scan: Scan) -> Scan:
    return replace(scan, channels=(replace(scan.image, voxels=-scan.image.voxels), *scan.channels[1:]))


def locate_in_any_contrast(
    frames: Sequence[Scan], atlas_set: AtlasSet, candidates: Sequence[int], settings: RegistrationSettings
) -> tuple[InitialTransforms, Contrast]:
    """Align one subject's `frames` to the `candidates`, in the contrast that fits best."""
    model, contrast, signed_frames = atlas_set.initialization, SAME_CONTRAST, frames
    best = find_initial_transforms(frames, model, candidates)
    if best.score < _CLEAR_SCORE:
        negated_frames = list(map(negate_scan, frames))
        inverted = find_initial_transforms(negated_frames, model, candidates)
        if inverted.score > max(_MIN_INVERSION_RATIO * best.score, MIN_INITIALIZATION_SCORE):
            best, contrast, signed_frames = inverted, Contrast(is_inverted=True), negated_frames
    rows = [row for row, index in enumerate(candidates) if model.summaries[index].phase == frames[0].phase]
    rows = _sample_evenly(rows or range(len(candidates)), _TEMPLATE_ATLASES)
    subset, transforms = [candidates[row] for row in rows], best.transforms[rows]
    if best.score < _CLEAR_SCORE:
        transforms = find_initial_transforms(frames, model.to_structural(), subset).transforms
    min_residual = _MAX_RESIDUAL if best.score >= MIN_INITIALIZATION_SCORE else 0  # a failed alignment tries any map
    if converted := _convert_atlas_set(signed_frames, atlas_set, subset, transforms, settings, min_residual):
        remapped = find_initial_transforms(signed_frames, converted.initialization, candidates)
        log.debug("initial score %.2f, and %.2f with converted atlases", best.score, remapped.score)
        if remapped.score > max(_MIN_CONVERTED_RATIO * best.score, _MIN_CONVERTED_SCORE):
            best, contrast = remapped, replace(contrast, atlas_set=converted)
    if contrast is not SAME_CONTRAST:
        kind = "differs from" if contrast.atlas_set else "is the inverse of"
        log.info("%s: its contrast %s the atlases', so the two are matched first", frames[0].image.name, kind)
    return best, contrast


def _sample_evenly(items: Sequence[int], max_count: int) -> list[int]:
    return list(items[:: -(-len(items) // max_count)])


def _convert_atlas_set(
    frames: Sequence[Scan],
    atlas_set: AtlasSet,
    subset: Sequence[int],
    transforms: np.ndarray,
    settings: RegistrationSettings,
    min_residual: float,
) -> AtlasSet | None:
    """Return all atlases in the contrast of `frames`, or None if the map's residual is under `min_residual`.

    `transforms` align the atlases whose indices are in `subset`.
    """
    originals = [atlas_set.atlases[index] for index in subset]
    for method in ("affine", "ffd"):  # the first is cheap, and rules out most targets. NMI suits any contrast
        fitted = _fit_intensity_map(frames[0], originals, originals, transforms, replace(settings, method=method))
        if fitted is None or fitted.residual < min_residual:
            return None
    assert fitted
    converted = _convert_atlases(atlas_set, subset, fitted.levels, settings)
    transforms = find_initial_transforms(frames, converted.initialization, range(len(subset))).transforms
    fitted = _fit_intensity_map(frames[0], originals, converted.atlases, transforms, replace(settings, method="dense"))
    if fitted is None or fitted.residual < min_residual:
        return None
    return _convert_atlases(atlas_set, range(len(atlas_set.atlases)), fitted.levels, settings)


def _fit_intensity_map(
    target: Scan,
    originals: Sequence[Atlas],
    moving: Sequence[Atlas],
    transforms: np.ndarray,
    settings: RegistrationSettings,
) -> _IntensityMap | None:
    """Register some of `moving`, and fit the map from their `originals`. Return None if there is no contrast to fit."""
    aligned = list(map(AlignedAtlas, moving, transforms))
    if (box := compute_label_box(target.grid, aligned)) is None:
        return None
    try:
        crop = crop_target(target, box, settings.is_slicewise(target.grid))
    except InputError:
        return None
    if settings.method == "affine":
        grid, voxels = crop.lattice_grid, crop.lattice
        displacements = dict.fromkeys(_sample_evenly(range(len(aligned)), _FITTED_ATLASES), NO_DISPLACEMENT)
    else:
        grid, voxels, selected = crop.grid, crop.inner_box, select_atlases(crop, aligned, _FITTED_ATLASES)
        optimizer = GroupwiseDeformation(
            crop, [aligned[i] for i in selected], replace(settings, refine=False), len(selected)
        )
        deformations = optimizer.compute_deformations(0, len(selected))
        displacements = {i: deformation.resample_displacement(grid) for i, deformation in zip(selected, deformations)}
    valid_mask = crop.valid_mask[voxels]
    values = crop.voxels[0][voxels][valid_mask]
    values = values.clip(*estimate_robust_range(values))
    moments = np.zeros((2, 1, _BIN_COUNT))
    for index, displacement in displacements.items():
        original = AlignedAtlas(originals[index], transforms[index])
        warped = original.resample_images(grid, displacement)[0][valid_mask]
        is_labeled = original.resample_labels(grid, displacement)[valid_mask] > 0
        weights = 1 + _LABEL_WEIGHT * is_labeled * len(values) / max(is_labeled.sum(), 1)
        bins = np.rint(_compute_bin_positions(original.atlas, warped)).astype(np.intp)
        moments[:, 0] += [np.bincount(bins, weights * factor, _BIN_COUNT) for factor in (1, values - values.min())]
    counts, sums = smooth_gaussian(moments, _BIN_SIGMAS)[:, 0]
    [occupied] = np.nonzero(counts > 0)
    levels = np.interp(np.arange(_BIN_COUNT), occupied, sums[occupied] / counts[occupied])
    return _IntensityMap(levels, counts) if np.ptp(levels) > 0 else None


def _compute_bin_positions(atlas: Atlas, values: np.ndarray) -> np.ndarray:
    """Map quantized `values` to fractional bins, by their rank among the voxels in and around the atlas's labels."""
    labeled = sample_voxels(np.flatnonzero(atlas.labels))
    start = np.rint(compute_index_matrix(atlas.label_grid, atlas.grid)[:3, 3:]).astype(np.intp)
    everywhere = np.linspace(0, atlas.labels.size - 1, len(labeled)).astype(np.intp)
    indices = start + np.unravel_index(np.concatenate([labeled, everywhere]), atlas.labels.shape)
    samples = atlas.intensities[0].take(np.ravel_multi_index(tuple(indices), atlas.grid.shape, mode="clip"))
    positions = np.array(values, np.float32)
    match_deciles(positions, estimate_deciles(samples), _DECILE_BINS)
    return positions.clip(0, _BIN_COUNT - 1)


def _convert_atlases(
    atlas_set: AtlasSet, indices: Sequence[int], levels: np.ndarray, settings: RegistrationSettings
) -> AtlasSet:
    """Return the atlases at `indices` with each bin mapped to its level, and their initialisation model."""
    model, levels = atlas_set.initialization, (levels - levels.min()) / np.ptp(levels) * MAX_QUANTIZED

    def convert_atlas(index: int) -> tuple[Atlas, Scan]:
        atlas, summary = atlas_set.atlases[index], model.summaries[index]
        positions = _compute_bin_positions(atlas, np.arange(MAX_QUANTIZED + 1))
        table, intensities = (
            np.interp(positions, np.arange(_BIN_COUNT), levels).astype(np.uint16),
            atlas.intensities.copy(),
        )
        intensities[0] = table[intensities[0]]
        blank_value = None if atlas.blank_value is None else int(table[atlas.blank_value])
        if blank_value is not None and blank_value > _MAX_BLANK_VALUE:
            blank_value = None
        labels = resample_labels(atlas.labels, compute_index_matrix(atlas.grid, atlas.label_grid), atlas.grid.shape)
        image = Image(intensities[0].astype(np.float32), atlas.grid, atlas.id)
        label_map = LabelMap(labels, np.arange(int(atlas.labels.max()) + 1), atlas.grid)
        scan = Scan(atlas.id, (image,), label_map, subject=summary.subject, phase=summary.phase)
        return replace(atlas, intensities=intensities, blank_value=blank_value), scan

    atlases, scans = zip(*map_parallel(convert_atlas, indices))
    landmarks = [model.landmarks[index] for index in indices]
    return AtlasSet(atlases, replace(prepare_initialization(scans, settings), landmarks=landmarks))
