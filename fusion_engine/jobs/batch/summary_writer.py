"""Write summary.csv from the records of an output directory, keeping the user's edits of it."""

import json
import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from fusion_engine.io.atomic import write_atomically
from fusion_engine.io.manifest import Row
from fusion_engine.io.tables import write_table
from fusion_engine.jobs.batch.edits import back_up_file
from fusion_engine.jobs.batch.hashing import hash_json
from fusion_engine.jobs.batch.joined_tables import write_joined_tables
from fusion_engine.jobs.batch.records import STATE_DIRECTORY, Record, SummaryRow, get_record_path, read_all_records
from fusion_engine.jobs.batch.results import ResultDirectory
from fusion_engine.jobs.batch.summary import REVIEW_COLUMN, SUMMARY_FILE
from fusion_engine.jobs.batch.summary_merge import (
    Baseline,
    UserTable,
    is_equivalent,
    list_columns,
    match_rows,
    merge_summary,
    read_user_table,
)
from fusion_engine.runtime.errors import InputError, OutputError

log = logging.getLogger(__name__)

_BASELINE_FILE = "summary.baseline"
_UPDATE_INTERVAL_RATIO = 50  # an update reads every record, so intermediate ones get at most 1/50 of the run's time


class SummaryWriter:
    """Keeps the summary of `directory` current. It lists the manifest's `rows` first, then earlier batches' results."""

    def __init__(self, directory: ResultDirectory, rows: Sequence[Row], summary: dict[str, SummaryRow]) -> None:
        self._directory, self._path = directory, directory.path / SUMMARY_FILE
        self._baseline_path = directory.path / STATE_DIRECTORY / _BASELINE_FILE
        self._ids = {get_record_path(directory.path, row.id): row.id for row in rows}
        self._summary = summary  # this run's rows: on a full disk, a failure has no record
        self._lock, self._next_update_time, self._is_finished = threading.Lock(), 0.0, False

    def update_baseline(self) -> None:
        """Note the rows that the user has deleted, and rebuild a missing baseline. Call it before records change.

        Rows that vanish later are restored, because the likely cause is an editor that saved an outdated copy.
        """
        if not self._path.exists():
            return
        with self._directory.acquire_commit_lock():
            stored = self._read_baseline()
            baseline = stored or self._generate_rows(include_all=True)
            try:
                user = self._read_user_table(baseline, baseline)
            except InputError as error:
                log.warning("%s", error)
                user = UserTable()
            indices = match_rows(user.rows, baseline.rows)
            if stored:
                is_reliable = user.rows and self._directory.has_locks  # or else shards may drop each other's rows
                baseline.deleted_ids = [row_id for row_id in baseline.rows if is_reliable and row_id not in indices]
            else:  # the summary may predate some records
                for row_id, index in indices.items():
                    seconds = baseline.rows[row_id].get("seconds", "")
                    if not is_equivalent(user.rows[index].get("seconds", seconds), seconds):
                        del baseline.result_hashes[row_id]
                if user.rows:
                    baseline.rows = {row_id: row for row_id, row in baseline.rows.items() if row_id in indices}
            self._write_baseline(baseline)
        if baseline.deleted_ids:
            log.warning(
                "%s: the rows of %s were deleted, and stay so; to restore one, add a row with only its id",
                self._path,
                ", ".join(baseline.deleted_ids),
            )

    def update_summary(self) -> None:
        """Write the summary during the run, so that a killed run leaves a recent one. `finish_run` reports errors."""
        if time.monotonic() >= self._next_update_time:
            with self._lock, suppress(InputError, OSError), self._directory.acquire_commit_lock():
                start = time.monotonic()
                if self._directory.is_active():
                    self._write_summary(is_final=False)
                self._next_update_time = start + _UPDATE_INTERVAL_RATIO * (time.monotonic() - start)

    def finish_run(self) -> None:
        """Write the final summary and revoke the run lock in one step, so that no result can follow the summary."""
        with self._lock, self._directory.acquire_commit_lock():
            if self._is_finished:
                return
            try:
                ids = self._write_summary(is_final=True)
            except InputError as error:
                raise OutputError(
                    f"{error}. Finished results are kept, but this file was not updated: "
                    "correct or delete it, and run the command again"
                ) from error
            write_joined_tables(self._directory, ids)
            self._directory.revoke_lock()
            self._is_finished = True

    def _write_summary(self, is_final: bool) -> list[str]:
        """Write the summary, and return the ids of its generated rows that did not fail."""
        baseline, current = self._read_baseline() or Baseline(), self._generate_rows()
        if not is_final:  # a lost result may yet be recomputed identically, and then keeps its edited cells
            for row_id in [row_id for row_id in baseline.rows if row_id not in current.rows]:
                current.rows[row_id] = baseline.rows[row_id]
                current.result_hashes[row_id] = baseline.result_hashes.get(row_id, "")
        user = self._read_user_table(baseline, current)
        table, conflicts = merge_summary(baseline, user, current)
        if conflicts:
            reason = f"had edited cells for results that have since been replaced ({', '.join(conflicts)})"
            back_up_file(self._directory.path, SUMMARY_FILE, reason)
        elif user.has_other_text:
            back_up_file(self._directory.path, SUMMARY_FILE, "had text that is not part of its table")
        if table:
            write_table(self._path, table)
        else:
            self._path.unlink(missing_ok=True)
        self._write_baseline(current)
        return [row_id for row_id, row in current.rows.items() if row["status"] != "failed"]

    def _read_user_table(self, baseline: Baseline, current: Baseline) -> UserTable:
        try:
            return read_user_table(self._path, list_columns([*baseline.rows.values(), *current.rows.values()]))
        except InputError:
            if self._directory.overwrite:
                return UserTable(has_other_text=True)
            raise

    def _generate_rows(self, include_all: bool = False) -> Baseline:
        """Build a row for each result that exists and each failure that is current; if `include_all`, for all."""
        records, generated = read_all_records(self._directory.path), Baseline()
        for path in dict.fromkeys([*self._ids, *records]):
            record, own_row = records.get(path, Record()), self._summary.get(self._ids.get(path, ""), {})
            failure = own_row if own_row.get("status") == "failed" else record.failure
            row = failure or _annotate_result(record)
            if row and (include_all or self._has_outputs(record) or (failure and path in self._ids)):
                generated.rows[row["id"]] = {key: "" if value is None else str(value) for key, value in row.items()}
                content = None if failure else [record.row_hash, record.outputs]
                generated.result_hashes[row["id"]] = hash_json([row["run"], content])
        return generated

    def _has_outputs(self, record: Record) -> bool:
        labels = (record.result or {}).get("labels")
        return self._directory.has_results([labels] if labels in record.outputs else record.outputs)

    def _read_baseline(self) -> Baseline | None:
        """Return the stored baseline; None if it is missing or corrupt."""
        with suppress(OSError, ValueError, TypeError):
            content, content_hash = json.loads(self._baseline_path.read_bytes())
            if hash_json(content) == content_hash:
                return Baseline(**content)
        return None

    def _write_baseline(self, baseline: Baseline) -> None:
        content = asdict(baseline)
        with write_atomically(self._baseline_path) as staged_path:
            staged_path.write_text(json.dumps([content, hash_json(content)]), encoding="utf-8")


def _annotate_result(record: Record) -> SummaryRow | None:
    """Return the summary row of the record's result, marked if it is edited or awaits an overwrite."""
    if not record.result:
        return None
    row, notes = record.result | {REVIEW_COLUMN: ""}, [record.result["message"]]
    if record.edited:
        row["edited"] = ";".join(record.edited)
        notes.append(f"edited after the run: {', '.join(record.edited)}")
    if record.superseded_by:
        row["superseded_by"] = record.superseded_by
        notes.append(f"the --overwrite of {record.superseded_by} has not replaced this result")
    return row | {"message": "; ".join(filter(None, notes))}
