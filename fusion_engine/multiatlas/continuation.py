"""Continue the training of a library's networks after atlases were added to it, or their labels edited."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from fusion_engine.core.images import Scan
from fusion_engine.multiatlas.corrector.fine_tuning import correct_out_of_fold, fine_tune_corrector
from fusion_engine.multiatlas.corrector.model import Corrector
from fusion_engine.multiatlas.corrector.training import Validation, assign_network_folds, score_results
from fusion_engine.multiatlas.library import Library
from fusion_engine.multiatlas.presets import Preset
from fusion_engine.multiatlas.pseudo_labels import subsample_evenly
from fusion_engine.multiatlas.stored_library import StoredLibrary
from fusion_engine.multiatlas.training import MAX_HELD_OUT_FRAMES, Report, finish_training, segment_held_out

log = logging.getLogger(__name__)

_MAX_ADDED_FRACTION = 0.5  # of the atlases; with more, a full training costs little more and is more accurate
# Earlier atlases that are trained on again, so that the networks do not forget them, and that validate the result.
_MIN_REPLAYED_COUNT, _REPLAYED_PER_ADDED = 24, 3
_MIN_STEP_FRACTION = 0.02  # of a full training; the fraction of added atlases is added to it


def can_continue(stored: StoredLibrary) -> bool:
    """Return whether `stored` has networks that were trained on most of its atlases."""
    has_networks = stored.corrector is not None and bool(stored.corrector.networks)
    return has_networks and len(stored.added_ids) <= _MAX_ADDED_FRACTION * len(stored.atlases)


def continue_training(
    stored: StoredLibrary, subjects: Sequence[int], step_count: int | None, preset: Preset, unlabelled: Sequence[Scan]
) -> tuple[Library, Report]:
    """Fine-tune the networks of `stored` on its added atlases and a sample of the others, and calibrate it again.

    The arguments are those of `train_library`. The settings and the other stages are kept as they are.
    """
    assert stored.corrector
    atlases, library = stored.atlases, stored.build_library(include_learned=False)
    atlas_folds = _extend_folds(stored.corrector, subjects)
    added = [index for index, atlas in enumerate(atlases) if atlas.id in stored.added_ids]
    log.info("continuing from the library's networks, with %d added or edited atlases", len(added))
    # Taking whole subjects saves alignments, since the frames of one acquisition share theirs.
    earlier = sorted({subject for atlas, subject in zip(atlases, subjects) if atlas.id not in stored.added_ids})
    replayed_fraction = max(_MIN_REPLAYED_COUNT, _REPLAYED_PER_ADDED * len(added)) / (len(atlases) - len(added))
    earlier.sort(key=dict(zip(subjects, atlas_folds)).__getitem__)  # so that the sample covers every fold
    replayed = subsample_evenly(earlier, math.ceil(replayed_fraction * len(earlier)))
    indices = sorted({*added, *(index for index, subject in enumerate(subjects) if subject in replayed)})
    indices = sorted({*added, *subsample_evenly(indices, MAX_HELD_OUT_FRAMES)})
    held_out = segment_held_out(library, atlases, subjects, indices)

    pose = stored.corrector.pose.add_atlases(held_out.transforms, len(atlases))
    corrector = replace(stored.corrector, pose=pose, atlas_folds=atlas_folds)
    frames, folds = held_out.frames, [atlas_folds[index] for index in held_out.indices]
    results, fused = correct_out_of_fold(corrector, frames, folds), [frame.fused.probabilities for frame in frames]
    scores = {"fusion": score_results(frames, fused), "earlier corrector": score_results(frames, results)}
    validation, full_step_count = Validation(corrector, results, scores), preset.count_steps(len(atlases))
    added_step_count = round((_MIN_STEP_FRACTION + len(added) / len(atlases)) * full_step_count)
    if added and (count := added_step_count if step_count is None else step_count):
        validation = fine_tune_corrector(validation, "further training", frames, folds, count, stored.mirror_pairs)
    step_count = full_step_count if step_count is None else step_count
    library, report = finish_training(library, held_out, validation, step_count, stored.mirror_pairs, unlabelled)
    return library, (report | {"sampled_atlases": len(frames)}) if len(indices) < len(atlases) else report


def _extend_folds(corrector: Corrector, subjects: Sequence[int]) -> tuple[int, ...]:
    """Return each atlas's fold. An added subject joins the fold that has the fewest subjects."""
    trained, network_count = subjects[: len(corrector.pose.axes)], len(corrector.networks)
    trained_folds = corrector.atlas_folds or assign_network_folds(trained, network_count).tolist()
    folds = dict(zip(trained, trained_folds))
    for subject in subjects:
        folds.setdefault(subject, min(range(network_count), key=list(folds.values()).count))
    return (*trained_folds, *(folds[subject] for subject in subjects[len(trained) :]))
