"""Update the summary.csv of a finished run: mark the edited results, and set cells as a user would."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from fusion_engine.io.manifest import Row
from fusion_engine.io.overwrite import InputFiles
from fusion_engine.io.tables import write_table
from fusion_engine.jobs.batch.edits import back_up_file
from fusion_engine.jobs.batch.records import read_all_records
from fusion_engine.jobs.batch.results import ResultDirectory
from fusion_engine.jobs.batch.resuming import mark_earlier_edits
from fusion_engine.jobs.batch.summary import REVIEW_COLUMN, SUMMARY_FILE, read_summary
from fusion_engine.jobs.batch.summary_merge import match_rows, read_user_table
from fusion_engine.jobs.batch.summary_writer import SummaryWriter
from fusion_engine.runtime.errors import InputError
from fusion_engine.runtime.interrupts import guarantee_cleanup


def update_summary(path: Path, cells_by_id: Mapping[str, Mapping[str, str]]) -> None:
    """Bring the summary of the output directory `path` up to date with its files, then set `cells_by_id`.

    A directory that was copied without its resume records only gets the cells.
    """
    records = {file: record for file, record in read_all_records(path).items() if record.run_hash}
    # Under the hash of the latest run, so that it need not wait for that run to end.
    run_hash = records[max(records, key=lambda file: file.stat().st_mtime_ns)].run_hash if records else ""
    directory = ResultDirectory(path.resolve(), False, InputFiles([]), run_hash)
    with directory.acquire_lock() if records else nullcontext() as locked:
        if locked:
            rows = [Row(row_id, path) for row_id in read_summary(path / SUMMARY_FILE)]
            writer = SummaryWriter(locked, rows, {})
            writer.update_baseline()
            with guarantee_cleanup(writer.finish_run):
                mark_earlier_edits(locked, [], hashes_labels=True)
        if cells_by_id:
            with locked.acquire_commit_lock() if locked else nullcontext():
                _set_cells(path, cells_by_id)


def _set_cells(directory: Path, cells_by_id: Mapping[str, Mapping[str, str]]) -> None:
    path = directory / SUMMARY_FILE
    table = read_user_table(path, [REVIEW_COLUMN, "edited"])
    indices = match_rows(table.rows, {row_id: {"id": row_id} for row_id in cells_by_id})
    if missing := [row_id for row_id in cells_by_id if row_id not in indices]:
        raise InputError(f"{path}: has no row with the id {missing[0]!r}")
    for row_id, cells in cells_by_id.items():
        table.rows[indices[row_id]].update(cells)
    if table.has_other_text:
        back_up_file(directory, SUMMARY_FILE, "had text that is not part of its table")
    write_table(path, table.rows)
