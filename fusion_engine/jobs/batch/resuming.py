"""Before a run computes: find the results to reuse, and mark the edited ones and those that it will replace."""

import logging
from collections.abc import Sequence

from fusion_engine.io.manifest import Row
from fusion_engine.jobs.batch.edits import FileState, get_file_state, list_modified_files
from fusion_engine.jobs.batch.records import Record, SummaryRow, read_all_records
from fusion_engine.jobs.batch.results import ResultDirectory
from fusion_engine.jobs.batch.rows import Batch, get_path_cells
from fusion_engine.runtime.errors import InputError, OutputError

log = logging.getLogger(__name__)

_MAX_LISTED_ERRORS = 5  # a changed setting conflicts with every row, and would flood the terminal


def find_reusable_results(batch: Batch, rows: Sequence[Row]) -> dict[str, Record]:
    """Return the records of reusable results by id. Raise one error for all files that may not be replaced."""
    records, errors = {}, []
    for row in rows:
        names = batch.job.list_outputs(row)
        if not batch.directory.has_results(names):
            continue
        try:
            row_hash, _ = batch.hash_row(row)
            if record := batch.directory.find_result(row, row_hash):
                records[row.id] = record
            else:
                batch.directory.check_replaceable(row, row_hash, names)
                if batch.directory.read_record(row.id).is_corrupt:
                    log.warning("the resume record of %s is corrupt, so it is processed again", row.id)
        except InputError:
            continue  # the row fails later, without stopping the others
        except OutputError as error:
            errors.append(str(error))
    if errors:
        remainder = [f"and {len(errors) - _MAX_LISTED_ERRORS} more"] if len(errors) > _MAX_LISTED_ERRORS else []
        raise OutputError("\n".join(errors[:_MAX_LISTED_ERRORS] + remainder))
    return records


def adopt_results(directory: ResultDirectory, rows: Sequence[Row], records: dict[str, Record]) -> dict[str, SummaryRow]:
    """Record that the results in `records` are current, and return their summary rows by id."""
    summary = {}
    for row in rows:
        if (record := records.get(row.id)) and record.result:
            summary[row.id] = record.result | {"run": directory.run_id} | get_path_cells(row)  # they may have moved
            changes = {"result": summary[row.id], "edited": record.edited, "failure": None, "superseded_by": ""}
            directory.update_record(row.id, run_hash=directory.run_hash, **changes)
            for name in record.edited:
                log.warning("keeping %s, which was edited after the run", directory.path / name)
    if summary:
        log.info("keeping %d results made from the same inputs and settings", len(summary))
    return summary


def mark_earlier_edits(directory: ResultDirectory, rows: Sequence[Row], hashes_labels: bool = False) -> None:
    """Record the edits of results that are not among `rows`, which the summary lists too.

    With `hashes_labels`, edited labels are found whatever their modification time, which copying may have changed.
    """
    ids = {row.id for row in rows}
    for path, record in read_all_records(directory.path).items():
        if record.result and record.result["id"] not in ids:
            candidates = {*record.edited, *list_modified_files(directory.path, record.outputs, path)}
            candidates |= {record.result.get("labels", "")} if hashes_labels else set()
            edited = [
                name
                for name, file_hash in record.outputs.items()
                if name in candidates and get_file_state(directory.path / name, file_hash) is FileState.EDITED
            ]
            directory.update_record(record.result["id"], edited=edited)


def mark_superseded_results(directory: ResultDirectory, rows: Sequence[Row]) -> bool:
    """Mark the existing results of `rows` until they are replaced, so that even a killed --overwrite is detectable.

    Return whether there are any.
    """
    ids = [row.id for row in rows if directory.overwrite and directory.read_record(row.id).result]
    for row_id in ids:
        directory.update_record(row_id, superseded_by=directory.run_id)
    return bool(ids)
