"""Train a library: segment each atlas from the other subjects, then fit the corrector and the calibration."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusion_engine.core.images import Scan
from fusion_engine.multiatlas.agreement import IndependentWarps
from fusion_engine.multiatlas.corrector.canonical_pose import CanonicalPose, Transforms
from fusion_engine.multiatlas.corrector.fine_tuning import fine_tune_corrector
from fusion_engine.multiatlas.corrector.held_out import HeldOutFrame
from fusion_engine.multiatlas.corrector.model import FusedFrame
from fusion_engine.multiatlas.corrector.training import Validation, assign_network_folds, train_corrector
from fusion_engine.multiatlas.leave_one_out import HeldOutAtlas, hold_out_atlases
from fusion_engine.multiatlas.library import Library
from fusion_engine.multiatlas.mirroring import MirrorPairs
from fusion_engine.multiatlas.presets import DEFAULT_PRESET, Preset
from fusion_engine.multiatlas.pseudo_labels import select_trusted_frames, subsample_evenly
from fusion_engine.multiatlas.quality import Calibration, Evidence, compute_label_expected_dice
from fusion_engine.runtime.pool import get_target_concurrency, map_parallel
from fusion_engine.runtime.progress import track_progress

log = logging.getLogger(__name__)

type Report = dict[str, Any]  # of the cross-validation; it is stored in the library file, so its keys must not change

MAX_HELD_OUT_FRAMES = 200  # more would add time and memory, and little accuracy
_MAX_CALIBRATION_FRAMES = 31  # each may need another registration; odd, so that alternating phases are both sampled
_SELF_TRAINING_FRACTION = 0.5  # of the steps of a full training


class HeldOutSet(NamedTuple):
    """Atlases that were segmented from the other subjects. Those without a label that can be scored are omitted."""

    indices: list[int]  # into the atlases, per frame
    frames: list[HeldOutFrame]
    similarities: list[float]
    warps: list[IndependentWarps | None]  # None for a frame that is not used for calibration
    transforms: dict[int, Transforms]  # by atlas index, including the omitted ones


def train_library(
    library: Library,
    atlases: Sequence[Scan],
    subjects: Sequence[int],
    step_count: int | None,
    preset: Preset = DEFAULT_PRESET,
    mirror_pairs: MirrorPairs | None = None,
    unlabelled: Sequence[Scan] = (),
) -> tuple[Library, Report]:
    """Return `library` with a corrector and a calibration, and the cross-validation report.

    `subjects` has one entry per atlas; atlases with the same one are held out together. `step_count` is the number of
    training steps per network: 0 trains none, and None takes it from `preset`.
    """
    indices = subsample_evenly(range(len(atlases)), MAX_HELD_OUT_FRAMES)
    reduced = library if step_count == 0 else reduce_atlas_count(library, preset)
    held_out = segment_held_out(reduced, atlases, subjects, indices)
    if len({frame.subject for frame in held_out.frames}) < 2:
        log.warning("no two subjects annotate the same labels and region, so no corrector or calibration is trained")
        return library, {}
    pose = CanonicalPose.from_transforms(
        atlases[0].grid, held_out.transforms, len(atlases), library.segmenter.is_slicewise
    )
    validation = train_corrector(held_out.frames, pose, step_count, preset, mirror_pairs)
    if (corrector := validation.corrector) and corrector.networks:
        used_subjects = [frame.subject for frame in held_out.frames]
        folds = dict(zip(used_subjects, assign_network_folds(used_subjects, len(corrector.networks)).tolist()))
        corrector = replace(corrector, atlas_folds=tuple(folds.get(subject, 0) for subject in subjects))
        library, validation = reduced, validation._replace(corrector=corrector)
    elif reduced is not library:  # without networks, fusion needs all its atlases, and the other stages its results
        held_out, reduced_scores = segment_held_out(library, atlases, subjects, indices), validation.scores
        validation = train_corrector(
            held_out.frames, pose, step_count if corrector and corrector.reranker else 0, preset, mirror_pairs
        )
        validation = validation._replace(scores=reduced_scores | validation.scores)
    step_count = preset.count_steps(len(indices)) if step_count is None else step_count
    return finish_training(library, held_out, validation, step_count, mirror_pairs, unlabelled)


def reduce_atlas_count(library: Library, preset: Preset) -> Library:
    """Return `library` with the atlas count of `preset`, or itself if that does not apply."""
    segmenter, count = library.segmenter, preset.atlas_count
    if count and segmenter.is_slicewise and len(segmenter.atlas_infos) > count and "atlas_count" not in library.options:
        return replace(library, options=library.options | {"atlas_count": count})
    return library


def segment_held_out(
    library: Library, atlases: Sequence[Scan], subjects: Sequence[int], indices: Sequence[int]
) -> HeldOutSet:
    """Segment the `atlases` at `indices` from the other subjects' atlases and their mirror images."""
    segmenter, settings = library.segmenter, library.settings
    folds = list(subjects) * (len(segmenter.atlas_infos) // len(atlases))
    aligned = hold_out_atlases(segmenter, atlases, folds, indices=indices)
    calibration_indices = subsample_evenly(indices, _MAX_CALIBRATION_FRAMES)

    def segment_atlas(held: HeldOutAtlas) -> tuple[HeldOutFrame, float, IndependentWarps | None]:
        registered = held.register_atlases(segmenter, settings.registration)
        probabilities = registered.fuse_labels(settings.fusion).probabilities
        fused = FusedFrame.from_fusion(registered, probabilities, held.alignment)
        advance()
        frame = HeldOutFrame.from_atlas(folds[held.index], fused, held.atlas, registered.warped.box, registered.problem)
        if not frame.has_foreground or held.index not in calibration_indices:
            return frame, registered.similarity, None
        warps = IndependentWarps.from_frame(segmenter, registered, held.alignment, settings.registration)
        return frame, registered.similarity, warps

    held_out = HeldOutSet([], [], [], [], {held.index: held.alignment.transforms for held in aligned})
    with track_progress("Segmenting the atlases", len(aligned)) as advance:
        results = map_parallel(segment_atlas, aligned, get_target_concurrency())
        for held, (frame, similarity, warps) in zip(aligned, results):
            if frame.has_foreground:
                held_out.indices.append(held.index)
                held_out.frames.append(frame)
                held_out.similarities.append(similarity)
                held_out.warps.append(warps)
    return held_out


def finish_training(
    library: Library,
    held_out: HeldOutSet,
    validation: Validation,
    step_count: int,
    mirror_pairs: MirrorPairs | None,
    unlabelled: Sequence[Scan],
) -> tuple[Library, Report]:
    """Calibrate `library`, after self-training on any `unlabelled` images. `step_count` is that of a full training."""
    library, report = calibrate_library(library, held_out, validation)
    if not unlabelled:
        return library, report
    used_count, corrector = 0, validation.corrector
    if not (corrector and corrector.networks and step_count):
        log.warning("the unlabelled images are not used: only networks learn from them, and the library has none")
    elif frames := select_trusted_frames(library, unlabelled):
        folds = [corrector.atlas_folds[index] for index in held_out.indices]
        step_count = math.ceil(_SELF_TRAINING_FRACTION * step_count)
        validation = fine_tune_corrector(
            validation, "self-training", held_out.frames, folds, step_count, mirror_pairs, frames
        )
        library, report = calibrate_library(library, held_out, validation)
        used_count = len(frames) * (validation.corrector is not corrector)
    return library, report | {"unlabelled_images": used_count}


def calibrate_library(library: Library, held_out: HeldOutSet, validation: Validation) -> tuple[Library, Report]:
    """Return `library` with the corrector of `validation` and a calibration for it, and the report."""
    frames, results, label_values = held_out.frames, validation.results, library.segmenter.label_values
    label_dice = np.array([frame.compute_dice(result.label_indices) for frame, result in zip(frames, results)])
    frame_dice, mean_label_dice = np.nanmean(label_dice, axis=1), np.ma.masked_invalid(label_dice).mean(axis=0)
    evidence = {
        index: Evidence(
            warps.estimate_errors(result.label_indices),
            1 - compute_label_expected_dice(frame.restrict_probabilities(result), len(label_values)),
        )
        for index, (frame, result, warps) in enumerate(zip(frames, results, held_out.warps))
        if warps
    }
    calibration = Calibration.from_held_out(list(evidence.values()), label_dice[list(evidence)], held_out.similarities)
    dice_by_label = {
        str(value): dice for value, dice in zip(label_values[1:], mean_label_dice.tolist()) if dice is not None
    }
    report = {"expected_dice": float(frame_dice.mean()), "label_dice": dice_by_label, "stages": validation.scores}
    return replace(library, corrector=validation.corrector, calibration=calibration), report
