"""The `segment` job: segment each target from atlases, and write its label map."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.io.label_legends import COLOR_TABLE_NAMES, write_color_table
from fusion_engine.io.manifest import Row
from fusion_engine.io.result_formats import RESULT_FORMATS, check_result_format, write_result
from fusion_engine.io.tables import write_table
from fusion_engine.io.writing import write_image
from fusion_engine.jobs.atlas_source import AtlasSource, build_library
from fusion_engine.jobs.batch.job import Outcome, Worker
from fusion_engine.jobs.batch.joined_tables import get_part_path
from fusion_engine.jobs.batch.summary import STRUCTURES_FILE
from fusion_engine.jobs.subject_cache import SubjectCache
from fusion_engine.multiatlas.both_sides import segment_both_sides
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.validation import check_choice


@dataclass(frozen=True)
class SegmentJob:
    """A `Job` that writes each target's labels, uncertainty and rows of structures.csv."""

    atlases: AtlasSource
    options: dict[str, Any]
    probabilities: bool = False  # also write one map per label
    extra_formats: tuple[str, ...] = ()  # of `RESULT_FORMATS`, besides NIfTI
    write_image: bool = False

    def get_settings(self) -> dict[str, Any]:
        outputs = {"probabilities": self.probabilities, "formats": self.extra_formats, "write_image": self.write_image}
        return {"command": "segment"} | outputs | self.options | self.atlases.hash_rows()

    def list_inputs(self) -> list[Path]:
        return self.atlases.list_files()

    def list_outputs(self, row: Row) -> list[str]:
        names = [row.stem + RESULT_FORMATS[name] for name in ("nifti", *self.extra_formats)]
        return names + [_format_file_name(row, "image")] * self.write_image

    def load_worker(self) -> Worker:
        stored = self.atlases.read_for_options(self.options)
        library, labels = build_library(stored, self.options), stored.atlases[0].labels
        assert labels
        # `evaluate` matches named truth files by the atlases' own names, which --label-names must not replace.
        names = labels.names if self.atlases.legend_path else library.label_names
        return Worker(
            lambda rows: partial(self._segment_row, SubjectCache(library, rows), names),
            library.settings.to_options() | {"corrector": bool(library.corrector)},
        )

    def _segment_row(self, subject: SubjectCache, segment_names: Mapping[int, str], row: Row, out: Path) -> Outcome:
        for name in self.extra_formats:
            check_result_format(name, row)
        frames = subject.get_frames(row)
        _check_phase_frames(row, len(frames))
        library = subject.get_library()
        result = segment_both_sides(library, frames, subject.get_alignment(row))

        def write_output(kind: str, voxels: np.ndarray, column: str = "") -> dict[str, Any]:
            write_image(out / _format_file_name(row, kind), voxels, frames[0].image)
            return {column or kind: _format_file_name(row, kind)}

        columns = result.columns | write_output("labels", result.get_labels())
        columns |= write_output("uncertainty", result.get_uncertainty())
        if self.write_image:
            columns |= write_output("image", np.stack([frame.image.voxels for frame in frames]), "written_image")
        label_maps = [frame.get_labels() for frame in result.frames] if self.extra_formats else []
        for name in self.extra_formats:
            columns[name.replace("-", "_")] = file_name = row.stem + RESULT_FORMATS[name]
            write_result(name, out / file_name, label_maps, frames[0].image, row, library.legend)
        if segment_names:
            columns["label_names"] = json.dumps(dict(sorted(segment_names.items())), ensure_ascii=False)
        structures = [{"id": row.id} | structure._asdict() for structure in result.structures]
        write_table(get_part_path(out, row, STRUCTURES_FILE), structures)
        values = [structure.label for structure in result.structures]
        for name in COLOR_TABLE_NAMES:
            write_color_table(get_part_path(out, row, name), library.legend, values)
        if self.probabilities:
            for value in result.frames[0].label_values.tolist():
                write_output(f"probability_{value}", result.get_probability(value))
        return Outcome(result.status, result.message, columns)


def parse_formats(names: Sequence[str]) -> tuple[str, ...]:
    """Validate the values of `--format`, and return those other than NIfTI in a fixed order."""
    for name in names:
        check_choice("--format", name, RESULT_FORMATS)
    return tuple(name for name in RESULT_FORMATS if name in names and name != "nifti")


def _check_phase_frames(row: Row, frame_count: int) -> None:
    """Validate a cine's `ed_frame` and `es_frame` cells, which replace the detected frames in summary.csv."""
    if frame_count == 1:
        return
    for column, number in (("ed_frame", row.ed_frame), ("es_frame", row.es_frame)):
        if number and number > frame_count:
            raise InputError(f"{row.image}: has {frame_count} frames, but {column} is {number}; frames count from 1")
    if row.ed_frame and row.ed_frame == row.es_frame:
        raise InputError(f"{row.image}: ed_frame and es_frame are both {row.ed_frame}; they must differ")


def _format_file_name(row: Row, kind: str) -> str:
    return f"{row.stem}_{kind}.nii.gz"
