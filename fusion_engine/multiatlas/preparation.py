"""Prepare a library in memory: the entry point of `prepare` and of `fe.Library.prepare`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusion_engine.core.images import Scan
from fusion_engine.io.atlases import check_modalities
from fusion_engine.multiatlas.continuation import can_continue, continue_training
from fusion_engine.multiatlas.presets import PRESETS
from fusion_engine.multiatlas.settings import SegmentSettings
from fusion_engine.multiatlas.stored_library import StoredLibrary
from fusion_engine.multiatlas.subjects import number_subjects
from fusion_engine.multiatlas.training import train_library
from fusion_engine.runtime.validation import check_choice

log = logging.getLogger(__name__)


def prepare_library(
    stored: StoredLibrary,
    preset: str = "default",
    step_count: int | None = None,
    unlabelled: Sequence[Scan] = (),
    linked_ids: Sequence[tuple[str, str]] = (),
) -> StoredLibrary:
    """Return `stored` with a corrector, a calibration and a cross-validation report.

    If `stored` has networks already, and there are added atlases or `unlabelled` images, their training continues.
    `step_count` is the number of training steps per network: 0 trains none, and None takes it from `preset`.
    `linked_ids` are pairs of atlases that are of one person although neither their subjects nor their images say so.
    """
    check_choice("preset", preset, PRESETS)
    for scan in unlabelled:  # before the training, so that it is not wasted
        check_modalities(scan, len(stored.atlases[0].channels), stored.atlases[0].modalities)
    subjects = number_subjects(stored.atlases, linked_ids)
    if can_continue(stored) and (stored.added_ids or unlabelled):
        library, scores = continue_training(stored, subjects, step_count, PRESETS[preset], unlabelled)
    else:
        stored = stored.drop_training().choose_settings().infer_symmetry()
        if max(subjects) == 1:
            log.warning("one subject cannot be cross-validated, so no corrector or calibration is trained")
            return replace(stored, report=stored.report | {"atlases": len(stored.atlases)})
        if stored.mirror_pairs is not None:
            log.info("the anatomy is symmetric, so each atlas is also used mirrored from left to right")
        arguments = step_count, PRESETS[preset], stored.mirror_pairs, unlabelled
        library, scores = train_library(stored.build_library(), stored.atlases, subjects, *arguments)
    preset_options = [*stored.derived_options, *library.options.keys() - stored.options.keys()]
    return replace(
        stored,
        options=library.options,
        corrector=library.corrector,
        calibration=library.calibration if scores else None,
        report={"atlases": len(stored.atlases), "preset_options": sorted(preset_options)} | scores,
        added_ids=frozenset(),
    )


def change_options(stored: StoredLibrary, options: dict[str, Any]) -> StoredLibrary:
    """Return `stored` with `options` overriding its own. If they change a setting, what it learned is dropped."""
    merged, defaults = stored.options | options, SegmentSettings()
    if stored.calibration and defaults.apply_options(**merged) != defaults.apply_options(**stored.options):
        log.info("the library was prepared with other settings, so it is trained from the start")
        stored = stored.drop_training()
    preset_options = [name for name in stored.derived_options if name not in options]
    return replace(stored, options=stored.options | options, report=stored.report | {"preset_options": preset_options})
