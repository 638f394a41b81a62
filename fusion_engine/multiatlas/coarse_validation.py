"""Calibrate the status for atlases that `prepare` has not cross-validated, by a small, coarse leave-one-out."""

import logging
import threading
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fusion_engine.core.images import Image, LabelMap, Scan
from fusion_engine.fusion.settings import FusionSettings
from fusion_engine.imaging.intensity_window import invert_ct_window
from fusion_engine.imaging.overlap import count_voxels
from fusion_engine.imaging.resampling import rescale_grid
from fusion_engine.multiatlas.agreement import IndependentWarps, get_independent_settings
from fusion_engine.multiatlas.leave_one_out import HeldOutAtlas, hold_out_atlases
from fusion_engine.multiatlas.mirroring import is_mirrored
from fusion_engine.multiatlas.pipeline import Segmenter
from fusion_engine.multiatlas.quality import Calibration, compute_mean_dice, fit_error_scales
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.registration.affines import compute_box_around, compute_corners
from fusion_engine.registration.atlases import AlignedAtlas, Atlas
from fusion_engine.registration.settings import RegistrationSettings
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import hold_lock, map_parallel

log = logging.getLogger(__name__)

# These bound the time to about two CPU-seconds, whatever the number and size of the atlases.
_MAX_SUBJECTS, _MAX_HELD_OUT = 10, 4
_MAX_LABEL_BOX_VOXELS = 40_000
_FIELD_OF_VIEW = 1.8  # times the size of the labels' bounding box
_MIN_SUBJECTS = 3  # a held-out atlas needs two others to compare
_MIN_LABEL_VOXELS, _SMALL_LABEL_QUANTILE = 30, 0.25  # at the coarse resolution: the Dice of a smaller one says little
_MIN_DICE_RATIO = 0.5  # to the median; the held-out atlases of four public data sets all exceed 0.8
_FAST_METHODS = "mv", "jlf"


class _ScoredAtlas(NamedTuple):
    atlas_index: int  # in the full segmenter
    warps: IndependentWarps
    label_indices: np.ndarray
    true_dice: np.ndarray
    voxel_fraction: float  # of the original voxels: coarse labels agree more, so such a frame counts less


type _Key = tuple[str | None, RegistrationSettings, FusionSettings]  # the phase, and how its atlases are segmented

_cache: WeakKeyDictionary[Segmenter, dict[_Key, list[_ScoredAtlas]]] = WeakKeyDictionary()
_cache_lock = threading.Lock()


def calibrate_coarsely(
    segmenter: Segmenter, settings: SegmentSettings, phase: str | None, candidates: Collection[int]
) -> Calibration:
    """Return the calibration for a target of `phase` that is segmented from the atlas indices `candidates`.

    The leave-one-out runs once per segmenter and phase. A held-out atlas that is no candidate does not count.
    """
    phase = phase if any(info.phase == phase for info in segmenter.atlas_infos) else None
    # Depth matching would double the time, and mostly helps the outliers, which do not move a median.
    registration = replace(
        get_independent_settings(settings.registration), refine=settings.registration.refine, match_depth=None
    )
    key = phase, registration, settings.fusion if settings.fusion.method in _FAST_METHODS else FusionSettings()
    with hold_lock(_cache_lock):
        if key not in (results := _cache.setdefault(segmenter, {})):
            results[key] = _score_atlases(segmenter, *key)
    scored = _remove_failures([atlas for atlas in results[key] if atlas.atlas_index in candidates])
    if len(scored) < 2:
        return Calibration()
    errors = np.array([atlas.warps.estimate_errors(atlas.label_indices) for atlas in scored])
    true_dice = np.array([atlas.true_dice for atlas in scored])
    scales = fit_error_scales(errors, true_dice, frame_weight=scored[0].voxel_fraction)
    fused_count = min(len(candidates), settings.registration.atlas_count)  # more atlases lower the error
    target_errors = [replace(a.warps, fused_count=fused_count).estimate_errors(a.label_indices) for a in scored]
    error_ratio = np.nansum(target_errors) / max(np.nansum(errors), np.finfo(float).tiny)
    return Calibration(tuple(scales)).with_typical_dice(1 - error_ratio * (1 - true_dice))


def _remove_failures(scored: list[_ScoredAtlas]) -> list[_ScoredAtlas]:
    """Remove the atlases whose alignment failed: among so few, one would multiply every target's predicted error."""
    dice = [compute_mean_dice(atlas.true_dice) for atlas in scored]
    return [atlas for atlas, value in zip(scored, dice) if value >= _MIN_DICE_RATIO * np.median(dice)]


def _score_atlases(
    segmenter: Segmenter, phase: str | None, settings: RegistrationSettings, fusion: FusionSettings
) -> list[_ScoredAtlas]:
    """Segment up to `_MAX_HELD_OUT` coarse atlases of `phase`; none if the atlases are too few or too detailed."""
    indices = _sample_subjects(segmenter, phase)
    if len(indices) < _MIN_SUBJECTS:
        return []
    atlases = [segmenter.atlases[index] for index in indices]
    steps = [_compute_voxel_steps(atlas, settings) for atlas in atlases]
    sizes = count_voxels(atlases[0].labels, len(segmenter.label_values))[1:] / np.prod(steps[0])
    if np.quantile(sizes[sizes > 0], _SMALL_LABEL_QUANTILE) < _MIN_LABEL_VOXELS and np.max(steps[0]) > 1:
        return []
    step = np.median(steps, axis=0)
    scans = map_parallel(lambda atlas: _downsample_atlas(atlas, step, segmenter.label_values, settings), atlases)
    # Atlases of one fold share the search for the anatomy, which costs as much as their registration.
    fold_size = _MAX_HELD_OUT if len(scans) >= 2 * _MAX_HELD_OUT else 2 if len(scans) >= _MAX_HELD_OUT + 2 else 1
    folds = [index // fold_size for index in range(len(scans))]

    def score_atlas(held_out: HeldOutAtlas) -> _ScoredAtlas:
        registered = held_out.register_atlases(coarse, settings)
        result = registered.fuse_labels(fusion)
        warps = IndependentWarps.from_frame(coarse, registered, held_out.alignment, settings)
        labels = result.probabilities.label_indices
        return _ScoredAtlas(indices[held_out.index], warps, labels, held_out.compute_dice(result), 1 / step.prod())

    try:
        coarse = Segmenter(scans, settings)
        return map_parallel(score_atlas, hold_out_atlases(coarse, scans[:_MAX_HELD_OUT], folds))
    except InputError as error:  # the full atlases were valid, so the target must not fail
        log.info("the predicted Dice is not calibrated, because a held-out atlas cannot be segmented: %s", error)
        return []


def _sample_subjects(segmenter: Segmenter, phase: str | None) -> list[int]:
    """Return the indices of one atlas of `phase` for each of `_MAX_SUBJECTS` subjects, the held-out ones first."""
    by_subject = {
        info.subject or info.id: index
        for index, info in enumerate(segmenter.atlas_infos)
        if phase in (None, info.phase) and not is_mirrored(info.id)
    }
    indices = list(by_subject.values())
    indices = [indices[i] for i in np.unique(np.linspace(0, len(indices) - 1, _MAX_SUBJECTS).round().astype(int))]
    return indices[1::2] + indices[::2]  # interleaved, since a manifest may be sorted by diagnosis


def _compute_voxel_steps(atlas: Atlas, settings: RegistrationSettings) -> np.ndarray:
    """Return the (z, y, x) factors that reduce the labels' box to `_MAX_LABEL_BOX_VOXELS`. Slices are kept."""
    is_reduced = np.array([not settings.is_slicewise(atlas.grid), True, True])
    return np.where(is_reduced, max(atlas.labels.size / _MAX_LABEL_BOX_VOXELS, 1) ** (1 / is_reduced.sum()), 1)


def _downsample_atlas(
    atlas: Atlas, steps: np.ndarray, label_values: np.ndarray, settings: RegistrationSettings
) -> Scan:
    """Return the surroundings of the labels of `atlas` as a scan, with voxels that are `steps` times as large."""
    center = atlas.grid.to_index(compute_corners(atlas.label_grid).mean(axis=0))
    radius = _FIELD_OF_VIEW / 2 * np.multiply(atlas.label_grid.shape, atlas.grid.spacing)
    cropped = atlas.grid.crop(compute_box_around(atlas.grid, center, radius))
    grid = rescale_grid(cropped, (steps * cropped.spacing).tolist())
    aligned, annotated = AlignedAtlas(atlas, np.eye(4)), atlas.annotated_indices
    channels = aligned.resample_images(grid)
    atlas.dequantize_in_place(channels[0])
    if settings.hounsfield:
        invert_ct_window(channels[0])
    return Scan(
        atlas.id,
        tuple(Image(voxels, grid, f"atlas {atlas.id}") for voxels in channels),
        LabelMap(aligned.resample_annotations(grid), label_values, grid),
        mask=None if atlas.known is None else aligned.resample_known(grid),
        annotated_values=annotated and tuple(int(label_values[index]) for index in annotated if index),
    )
