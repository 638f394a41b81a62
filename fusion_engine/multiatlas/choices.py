"""Choose the settings of registration and fusion from the atlases, by leave-one-out on a few of them.

docs/methods/registration.md lists the candidates. The result depends on the atlases alone, never on a target.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from fusion_engine.core.bounding_box import find_label_bounds
from fusion_engine.core.geometry import compute_index_matrix
from fusion_engine.core.images import Image, Scan
from fusion_engine.fusion.priors import apply_priors
from fusion_engine.imaging.cropping import crop_to_content
from fusion_engine.imaging.intensity_window import has_hounsfield_units
from fusion_engine.imaging.resampling import resample_labels, rescale_grid, resize_volumes
from fusion_engine.multiatlas.leave_one_out import HeldOutAtlas, hold_out_atlases
from fusion_engine.multiatlas.pipeline import RegisteredFrame, Segmenter
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.multiatlas.subjects import group_subjects
from fusion_engine.registration.settings import DEFAULT_SETTINGS
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.pool import map_parallel
from fusion_engine.runtime.progress import track_progress

log = logging.getLogger(__name__)

type Options = dict[str, Any]

_MIN_SUBJECTS = 5  # fewer give differences in Dice that are mostly noise
_MAX_SUBJECTS, _MAX_HELD_OUT = 10, 6  # bound the cost
_ATLAS_COUNTS = {True: 8, False: 5}  # per held-out atlas, by `slicewise`: slices share vector lanes, so cost less
_MIN_GAIN = 0.004  # mean Dice by which a candidate must beat the current choice
_ROUNDS = ((2, -0.03), (4, 0.0), (_MAX_HELD_OUT, _MIN_GAIN))  # held-out atlases, and the gain needed to continue
_MAX_VALIDATED_VOXELS = 300_000  # in the labels' bounding box: larger atlases are coarsened for the validation
_MIN_LARGE_VOXELS = 1_200_000  # likewise: such an anatomy takes many seconds per atlas, as a whole brain does
_MIN_ANISOTROPY = 1.45  # slice spacing over pixel size: below it, slices have no advantage over 3D
_PRIOR_ANISOTROPY, _PRIOR_MAX_SLICES = 2.0, 24  # without validation: slicewise if the labels span few thick slices
_SPARSE_ANISOTROPY, _SPARSE_MAX_SLICES = 4.0, 10  # as in cardiac MR, on which the defaults for slices were validated
_MIN_MEDIUM_VOXELS = 40**3  # in the labels' bounding box: a smaller anatomy starts from the standard schedule

_SMOOTH_VOLUMES = {"schedule": "smooth", "refine": True}
_MATCHED_SLICES = {"match_depth": True}
_WINDOWS: dict[bool, list[Options]] = {  # by `slicewise`; the first is the default
    True: [{}, {"search": (3, 5, 5)}, {"search": (3, 7, 7), "patch": (1, 11, 11), "control_spacing": (1, 3, 3)}],
    False: [{}, {"search": (3, 3, 3)}, {"search": (3, 5, 5), "patch": (3, 5, 5)}],
}
# (`background_weight`, `intensity_prior`). Atlases that disagree shrink a structure, which a lower weight counters.
_PRIORS = list(product((1.0, 0.75, 0.55), (False, True)))


class Choices(NamedTuple):
    """What the atlases chose."""

    options: Options
    can_mirror: bool = False  # whether the atlases are few and small enough for twice as many to be worth their time


class _Anatomy(NamedTuple):
    """The medians over the atlases of what determines the candidates."""

    anisotropy: float  # of the canonical z axis
    slice_count: float  # that the labels span
    voxel_count: float  # in the labels' bounding box

    @classmethod
    def from_atlases(cls, atlases: Sequence[Scan]) -> Self:
        extents = np.array(map_parallel(_measure_extent, atlases))
        ratios = [atlas.grid.spacing[0] / max(atlas.grid.spacing[1:]) for atlas in atlases]
        return cls(*np.median([ratios, extents[:, 0], extents.prod(axis=1)], axis=1).tolist())

    @property
    def is_sparse(self) -> bool:
        return self.anisotropy >= _SPARSE_ANISOTROPY and self.slice_count <= _SPARSE_MAX_SLICES

    @property
    def is_large(self) -> bool:
        return self.voxel_count > _MIN_LARGE_VOXELS

    def list_modes(self) -> list[bool]:
        """Return the candidates for `slicewise`, the more promising one first."""
        if self.anisotropy < _MIN_ANISOTROPY:
            return [False]
        is_likely = self.anisotropy >= _PRIOR_ANISOTROPY and self.slice_count <= _PRIOR_MAX_SLICES
        return [is_likely, not is_likely]

    def list_variants(self, slicewise: bool) -> list[Options]:
        """Return the two candidates for the other registration options, the more promising one first."""
        if slicewise:
            return [_MATCHED_SLICES, {}] if self.slice_count > _SPARSE_MAX_SLICES else [{}, _MATCHED_SLICES]
        is_medium = self.voxel_count >= _MIN_MEDIUM_VOXELS and not self.is_large
        return [_SMOOTH_VOLUMES, {}] if is_medium or self.anisotropy >= _MIN_ANISOTROPY else [{}, _SMOOTH_VOLUMES]


@dataclass(eq=False)
class _Trial:
    """One candidate for the registration options, with the held-out atlases that it has registered so far."""

    options: Options
    atlases: Sequence[Scan]  # each of another subject; the first are held out
    segmenter: Segmenter
    held_out: list[HeldOutAtlas] = field(default_factory=list)
    frames: list[RegisteredFrame] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # per frame: the mean Dice of the default fusion

    @classmethod
    def from_atlases(cls, atlases: Sequence[Scan], options: Options) -> Self:
        return cls(options, atlases, Segmenter(atlases, SegmentSettings().apply_options(**options).registration))

    def with_options(self, options: Options) -> Self:
        """Return a new trial that shares `held_out`, and so the initial alignments."""
        return replace(self, options=options, frames=[], scores=[])

    def compute_scores(self, count: int) -> np.ndarray:
        """Return the mean Dice of each of the first `count` held-out atlases."""
        atlas_count, folds = _ATLAS_COUNTS[self.segmenter.is_slicewise], range(len(self.atlases))
        settings = SegmentSettings().apply_options(**self.options, atlas_count=atlas_count)
        if unaligned := folds[len(self.held_out) : count]:
            self.held_out.extend(hold_out_atlases(self.segmenter, self.atlases, folds, indices=unaligned))

        def segment_atlas(atlas: HeldOutAtlas) -> tuple[RegisteredFrame, float]:
            frame = atlas.register_atlases(self.segmenter, settings.registration)
            return frame, float(np.nanmean(atlas.compute_dice(frame.fuse_labels(settings.fusion))))

        for frame, score in map_parallel(segment_atlas, self.held_out[len(self.frames) : count]):
            self.frames.append(frame)
            self.scores.append(score)
        return np.array(self.scores[:count])


def choose_settings(atlases: Sequence[Scan], options: Options) -> Choices:
    """Complete `options` with the settings that suit `atlases`, which are in the canonical orientation.

    Of `options`, only `slicewise` and `hounsfield` affect the validation.
    """
    chosen: Options = {"hounsfield": True} if all(has_hounsfield_units(atlas.image) for atlas in atlases) else {}
    chosen |= {name: options[name] for name in ("slicewise", "hounsfield") if name in options}
    chosen, can_mirror = _choose_for_anatomy([crop_to_content([atlas])[0] for atlas in atlases], chosen)
    if options.get("method", "jlf") != "jlf":  # the windows were validated for this method only
        chosen = {name: value for name, value in chosen.items() if name not in vars(SegmentSettings().fusion)}
    if chosen := {name: value for name, value in chosen.items() if name not in options}:
        log.info("chosen from the atlases: %s", ", ".join(f"{name} {value}" for name, value in chosen.items()))
    return Choices(chosen | options, can_mirror)


def _choose_for_anatomy(atlases: Sequence[Scan], fixed: Options) -> Choices:
    """Choose the options other than `fixed`, by validation unless the answer is clear or the subjects are few."""
    anatomy, is_2d = _Anatomy.from_atlases(atlases), any(1 in atlas.grid.shape for atlas in atlases)
    if is_2d or (anatomy.is_sparse and fixed.get("slicewise", True)):
        return Choices(fixed)
    modes = [fixed["slicewise"]] if "slicewise" in fixed else anatomy.list_modes()
    candidates = {
        mode: [fixed | {"slicewise": mode} | extra for extra in anatomy.list_variants(mode)] for mode in modes
    }
    unvalidated = Choices(candidates[modes[0]][0] | ({"intensity_prior": True} if fixed.get("hounsfield") else {}))
    if (len(modes) == 1 and anatomy.is_large) or len(subset := _select_subjects(atlases)) < _MIN_SUBJECTS:
        return unvalidated
    if (factor := anatomy.voxel_count / _MAX_VALIDATED_VOXELS) > 1:
        subset = map_parallel(lambda atlas: _coarsen_atlas(atlas, factor), subset)
    try:
        options = _validate_candidates(subset, candidates, anatomy.is_large)
    except InputError as error:  # such as an atlas on which the others' labels fall outside the image
        log.info("the settings cannot be validated on the atlases: %s", error)
        return unvalidated
    return Choices(options, len(atlases) < DEFAULT_SETTINGS.atlas_count and not anatomy.is_large)


def _validate_candidates(atlases: Sequence[Scan], candidates: dict[bool, list[Options]], is_large: bool) -> Options:
    """Choose `slicewise`, then the better of its two `candidates`, then the fusion options.

    If the anatomy `is_large`, `atlases` are too coarse a copy to choose anything that is measured in voxels.
    """
    first, *others = (variants[0] for variants in candidates.values())
    with track_progress("Choosing the settings", 3) as advance:
        best = _Trial.from_atlases(atlases, first)
        for options in others:
            best = _select_trial(best, _Trial.from_atlases(atlases, options))
        advance()
        if not is_large:
            best = _select_trial(best, best.with_options(candidates[best.options["slicewise"]][1]))
        advance()
        fusion_options = _choose_fusion(best, [{}] if is_large else _WINDOWS[best.options["slicewise"]])
        advance()
    return best.options | fusion_options


def _select_trial(current: _Trial, candidate: _Trial) -> _Trial:
    """Return `candidate` if it passes all `_ROUNDS` against `current`, and else `current`."""
    for count, min_gain in _ROUNDS:
        scores = [trial.compute_scores(count).mean() for trial in (current, candidate)]
        log.debug("Dice on %d atlases: %.4f, and %.4f with %s", count, *scores, candidate.options)
        if scores[1] - scores[0] < min_gain:
            return current
    return candidate


def _choose_fusion(trial: _Trial, windows: Sequence[Options]) -> Options:
    """Return the fusion options with the highest Dice, counting `_MIN_GAIN` against each change from the defaults."""
    trial.compute_scores(_MAX_HELD_OUT)

    def score_atlas(index: int) -> list[float]:
        atlas, frame, scores = trial.held_out[index], trial.frames[index], []
        for window in windows:
            fused = frame.fuse_labels(SegmentSettings().apply_options(**window).fusion).probabilities
            results = (frame.to_segmentation(apply_priors(fused, frame.problem, *priors)) for priors in _PRIORS)
            scores += [float(np.nanmean(atlas.compute_dice(result))) for result in results]
        return scores

    scores = np.mean(map_parallel(score_atlas, range(len(trial.frames))), axis=0)
    log.debug("Dice by window and priors: %s", scores.round(4).tolist())
    candidates = list(product(windows, _PRIORS))
    penalties = [_MIN_GAIN * (bool(window) + (priors != _PRIORS[0])) for window, priors in candidates]
    window, (weight, intensity_prior) = candidates[np.argmax(scores - penalties)]
    return (
        window
        | ({"background_weight": weight} if weight != 1 else {})
        | ({"intensity_prior": True} if intensity_prior else {})
    )


def _select_subjects(atlases: Sequence[Scan]) -> list[Scan]:
    """Return one fully labelled atlas each of up to `_MAX_SUBJECTS` subjects, all of one phase.

    They span the range of the labels' volumes, and so does every prefix of them: the extremes come first.
    """
    complete = [atlas for atlas in atlases if atlas.mask is None and atlas.annotated_values is None]
    complete = [atlas for atlas in complete if atlas.phase == complete[0].phase]
    if len(complete) < _MIN_SUBJECTS:
        return complete
    ranked = sorted((complete[group[0]] for group in group_subjects(complete)), key=_measure_volume)
    remaining, selected = list(range(1, len(ranked))), [0]
    while remaining and len(selected) < _MAX_SUBJECTS:
        selected.append(remaining.pop(int(np.abs(np.subtract.outer(remaining, selected)).min(axis=1).argmax())))
    return [replace(ranked[index], subject=None) for index in selected]


def _measure_volume(atlas: Scan) -> float:
    assert atlas.labels
    return np.count_nonzero(atlas.labels.indices) * atlas.grid.voxel_volume


def _measure_extent(atlas: Scan) -> np.ndarray:
    """Return the (z, y, x) size of the labels' bounding box, in voxels."""
    assert atlas.labels
    return np.ptp(find_label_bounds(atlas.labels.indices), axis=1) + 1


def _coarsen_atlas(atlas: Scan, factor: float) -> Scan:
    """Return `atlas` with `factor` times fewer pixels in each slice."""
    assert atlas.labels
    grid = rescale_grid(atlas.grid, np.multiply(atlas.grid.spacing, (1, factor**0.5, factor**0.5)).tolist())
    channels = tuple(Image(resize_volumes(image.voxels, grid.shape), grid, image.name) for image in atlas.channels)
    indices = resample_labels(atlas.labels.indices, compute_index_matrix(grid, atlas.grid), grid.shape)
    return replace(atlas, channels=channels, labels=replace(atlas.labels, indices=indices, grid=grid))
