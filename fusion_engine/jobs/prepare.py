"""The `prepare` job: train a library from a manifest of atlases, and write it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from fusion_engine.core.images import Scan
from fusion_engine.io.atlases import load_rows
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.scans import load_frames
from fusion_engine.jobs.atlas_source import AtlasSource
from fusion_engine.jobs.batch.hashing import hash_configuration, hash_path
from fusion_engine.jobs.cross_validation.subjects import get_subject, infer_subjects
from fusion_engine.jobs.outputs import OutputGuard
from fusion_engine.multiatlas.library_file import read_report, write_library
from fusion_engine.multiatlas.preparation import change_options, prepare_library
from fusion_engine.multiatlas.presets import PRESETS
from fusion_engine.multiatlas.pseudo_labels import MAX_UNLABELLED_COUNT, subsample_evenly
from fusion_engine.multiatlas.settings import resolve_options
from fusion_engine.runtime.validation import check_choice

log = logging.getLogger(__name__)

_FRAMES_PER_CINE = 2  # of an unlabelled cine; its other frames are too similar to teach more


def run_preparation(
    source: AtlasSource,
    output_path: Path,
    settings_path: Path | None,
    step_count: int | None,
    overwrite: bool,
    preset: str = "default",
    unlabelled_path: Path | None = None,
    data_root: Path | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Write the library to `output_path`, and return its report. An identically configured library is kept.

    `step_count` is the number of training steps per network; None takes it from `preset`. `overrides` are options
    that take precedence over those in `settings_path`.
    """
    check_choice("preset", preset, PRESETS)
    options = resolve_options(settings_path, **overrides)
    unlabelled_rows = read_manifest(unlabelled_path, data_root) if unlabelled_path else []
    files = [*source.list_files(), *(file for row in unlabelled_rows for file in row.list_files(labels=False))]
    guard = OutputGuard([*source.paths, *files, *filter(None, [settings_path, unlabelled_path])], overwrite)
    guard.check_paths([output_path])
    row_hashes = source.hash_rows(), [row.get_metadata() for row in unlabelled_rows]
    configuration_hash = hash_configuration(options, step_count, row_hashes, list(map(hash_path, files)), preset)
    if guard.check_reusable(output_path, lambda path: read_report(path).get("recipe") == configuration_hash):
        log.info("keeping %s, which was made from the same atlases and settings", output_path)
        return read_report(output_path)
    library, unlabelled = change_options(source.read_stored_library(), options), load_unlabelled_scans(unlabelled_rows)
    library = prepare_library(library, preset, step_count, unlabelled, list_linked_ids(source.rows))
    library = replace(
        library,
        report={"recipe": configuration_hash, "label_names": library.legend.to_dict()["names"]} | library.report,
    )
    write_library(output_path, library)
    return library.report


def list_linked_ids(rows: Sequence[Row]) -> list[tuple[str, str]]:
    """Pair the ids of the `rows` that are of one person. The library stores only the subjects that the user gave."""
    rows = infer_subjects(rows)
    first_ids = {get_subject(row): row.id for row in reversed(rows)}
    return [(row.id, first_ids[get_subject(row)]) for row in rows]


def load_unlabelled_scans(rows: Sequence[Row]) -> list[Scan]:
    """Load as many of `rows` as self-training uses, without their labels."""
    rows = subsample_evenly(sorted(rows, key=lambda row: row.id), MAX_UNLABELLED_COUNT)
    return (
        list(chain(*load_rows(rows, lambda row: subsample_evenly(load_frames(row), _FRAMES_PER_CINE)))) if rows else []
    )
