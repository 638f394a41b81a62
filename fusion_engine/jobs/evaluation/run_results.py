"""What a run recorded about the label maps that it wrote, and the guard against analysing a mixture of runs."""

import csv
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from fusion_engine.core.images import LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.io.label_legends import COLOR_TABLE_NAMES, read_legend
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.reading import read_label_frames
from fusion_engine.io.tables import find_header, parse_number, unescape_formula
from fusion_engine.io.validation import wrap_read_errors
from fusion_engine.jobs.batch.summary import (
    REJECTED,
    REVIEW_COLUMN,
    STRUCTURES_FILE,
    SUMMARY_FILE,
    Origin,
    find_origins,
    read_summary,
)
from fusion_engine.runtime.errors import InputError, UsageError

log = logging.getLogger(__name__)


class RunResults:
    """The origins and summary.csv rows of label files, in any directories. A file that no run wrote has neither."""

    def __init__(self, files: Iterable[Path]) -> None:
        files = list(files)
        self.origins = find_origins(files)
        self._has_several_runs = len({origin.run for origin in self.origins.values()}) > 1
        self._legends: dict[Path, LabelLegend] = {}
        index_summary = cache(_index_summary)
        self._summary_rows = {file: index_summary(file.resolve().parent).get(file.resolve().name, {}) for file in files}

    def select_runs(self, runs: Collection[str]) -> set[Path]:
        """Keep only the results of `runs`, and return the files of the others. Without `runs`, reject a mixture."""
        if unknown := sorted(set(runs) - {origin.run for origin in self.origins.values()}):
            raise UsageError(f"--run {unknown[0]} made none of these results; {_count_runs(self.origins.values())}")
        if not runs and (mixtures := self.describe_mixtures()):
            raise InputError(
                f"{'; '.join(mixtures)}. Run the last command again with --overwrite for all targets, or choose with "
                "--run, which may be repeated to combine runs"
            )
        excluded = {file for file, origin in self.origins.items() if runs and origin.run not in runs}
        if excluded:
            log.warning("%d of %d results are left out, since other runs made them", len(excluded), len(self.origins))
        self.origins = {file: origin for file, origin in self.origins.items() if file not in excluded}
        self.check_synchronized()
        if edited := [origin.id for origin in self.origins.values() if origin.is_edited]:
            log.warning("%d label maps were edited after their run, the first being that of %s", len(edited), edited[0])
        return excluded

    def check_synchronized(self) -> None:
        """Raise `InputError` if a result lacks an edit of one of its other formats."""
        for file, origin in self.origins.items():
            if origin.pending_edit:
                raise InputError(
                    f"{file.with_name(origin.pending_edit)} was edited; run `fusion-engine review {file.parent}` "
                    "first, which writes the edit to the other formats"
                )

    def describe_mixtures(self) -> list[str]:
        """Describe each directory whose results come from several runs, or were due to be replaced by a later run."""
        by_directory = defaultdict(list)
        for file, origin in self.origins.items():
            by_directory[file.resolve().parent].append(origin)
        descriptions = []
        for directory, origins in by_directory.items():
            counts = _count_runs(origins)
            if superseded := [origin for origin in origins if origin.superseded_by]:
                descriptions.append(
                    f"{directory}: the --overwrite of {superseded[0].superseded_by} was interrupted or is "
                    f"incomplete, and has not replaced {len(superseded)} of {len(origins)} results; {counts}"
                )
            elif len({origin.run for origin in origins}) > 1:
                descriptions.append(f"{directory}: mixes runs with other atlases, models or settings; {counts}")
        return descriptions

    def get_origin_columns(self, *files: Path | None) -> dict[str, str]:
        """Return the cells of a result from `files`: `run` if there are several runs, `edited` if one is edited.

        `review` has the decisions, if all of `files` were reviewed or one was rejected.
        """
        origins = [self.origins[file] for file in files if file in self.origins]
        reviews = sorted({origin.review for origin in origins})
        cells = {
            "run": ", ".join(sorted({origin.run for origin in origins})) if self._has_several_runs else "",
            "edited": "yes" if any(origin.is_edited for origin in origins) else "",
            REVIEW_COLUMN: REJECTED if REJECTED in reviews else ", ".join(reviews) * all(reviews),
        }
        return {column: cell for column, cell in cells.items() if cell}

    def read_frames(self, file: Path, row: Row | None = None) -> list[LabelMap]:
        """Read a label file for `row`, with the segment names of its run if its format does not store them."""
        row = row or Row(file.name, file)
        selection = row.annotated_labels if file == row.labels else ()
        frames = read_label_frames(file, row.frame, row.image, row.series, selection)
        if frames[0].names or not (cell := self._summary_rows.get(file, {}).get("label_names")):
            return list(frames)
        try:
            names = {int(value): str(name) for value, name in json.loads(cell).items()}
        except (ValueError, AttributeError) as error:
            raise InputError(
                f"{file.parent / SUMMARY_FILE}: label_names must be a JSON object, got {cell!r}"
            ) from error
        return [replace(frame, names=names) for frame in frames]

    def read_legend(self, file: Path) -> LabelLegend:
        """Return the names and colours of the run that wrote `file`; an empty legend for any other file."""
        directory = file.resolve().parent
        if self._summary_rows.get(file) and directory not in self._legends:
            self._legends[directory] = read_run_legend(directory)
        return self._legends[directory] if self._summary_rows.get(file) else LabelLegend()

    def get_cine_phases(self, row: Row, frame_count: int) -> dict[int, str]:
        """Return "ED" and "ES" by frame number, where `row` or else the summary.csv of its labels gives them."""
        if frame_count == 1:
            return {}
        summary_row = self._summary_rows.get(row.get_labels_path(), {})
        phases: dict[int, str] = {}
        for phase, column, given in ("ED", "ed_frame", row.ed_frame), ("ES", "es_frame", row.es_frame):
            if not (cell := given or summary_row.get(column)):
                continue
            if (number := parse_number(cell)) not in range(1, frame_count + 1):
                raise InputError(f"{column} is {cell}, but {row.labels} has the frames 1 to {frame_count}")
            if phases.setdefault(int(number), phase) != phase:
                raise InputError(f"ed_frame and es_frame of {row.labels} are both {cell}")
        return phases


def read_result_rows(path: Path, data_root: Path | None = None) -> list[Row]:
    """Read a summary.csv as a manifest, without the rows that the user added, such as one of means."""
    summary = read_summary(path)
    rows = read_manifest(path, data_root)
    return [row for row in rows if row.labels or summary.get(row.id, {}).get("status")]


def read_run_legend(directory: Path) -> LabelLegend:
    """Return the names and colours of the colour table in a run's `directory`, if it has one."""
    path = directory / COLOR_TABLE_NAMES[0]
    return read_legend(path) if path.is_file() else LabelLegend()


def read_structures(directory: Path) -> dict[str, list[dict[str, str]]]:
    """Return the rows of a run's structures.csv by id; an empty dict if there is none."""
    structures = defaultdict(list)
    if (path := directory / STRUCTURES_FILE).is_file():
        with wrap_read_errors(path), path.open(encoding="utf-8-sig", newline="") as file:  # it may exceed MAX_ROWS
            delimiter, _, columns = find_header(path, file.readline(), ("id", "label", "status"))
            for row in csv.DictReader(file, columns, delimiter=delimiter, restval=""):
                cells = {column: unescape_formula(row[column]) for column in columns}
                structures[cells.get("id", "")].append(cells)
    return dict(structures)


def _index_summary(directory: Path) -> dict[str, Mapping[str, str]]:
    """Return the rows of the summary.csv in `directory`, by the name of their label file."""
    try:
        return {row.get("labels", ""): row for row in read_summary(directory / SUMMARY_FILE).values()}
    except InputError as error:  # it may be a table of the user's own
        log.warning("%s; it is not used", error)
        return {}


def _count_runs(origins: Iterable[Origin]) -> str:
    counts = Counter(origin.run for origin in origins)
    return ", ".join(f"{run} made {count}" for run, count in counts.most_common()) or "no run is recorded"
