"""Process one row of a batch, locally or on a cluster worker: hash, stage, run and publish."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fusion_engine.io.manifest import Row
from fusion_engine.jobs.batch.hashing import hash_json, hash_row_files
from fusion_engine.jobs.batch.job import Job, Outcome, RowWorker, Worker
from fusion_engine.jobs.batch.records import SummaryRow
from fusion_engine.jobs.batch.results import ResultDirectory
from fusion_engine.runtime.errors import FusionEngineError, InputError, format_memory_error


@dataclass(frozen=True)
class Batch:
    """A job bound to its locked output directory."""

    job: Job
    directory: ResultDirectory
    provenance: dict[str, Any]  # settings and versions, copied into each row's record
    input_hashes: dict[str, str] = field(default_factory=dict)  # of the files that all targets depend on, by path

    def hash_row(self, row: Row) -> tuple[str, dict[str, str]]:
        """Return the row hash, which does not depend on paths, and the hash of each input file by path."""
        file_hashes = hash_row_files(row, labels=False)
        return hash_json([self.directory.run_hash, list(file_hashes.values()), row.get_metadata()]), file_hashes

    def run_subject(self, worker: Worker, rows: Sequence[Row], pending_ids: set[str]) -> list[SummaryRow]:
        """Run those of one subject's `rows` that are in `pending_ids`."""
        process_row = worker.start_subject(rows)
        return [self._run_row(process_row, row) for row in rows if row.id in pending_ids]

    def _run_row(self, process_row: RowWorker, row: Row) -> SummaryRow:
        staging = self.directory.path
        try:
            row_hash, file_hashes = self.hash_row(row)
            with self.directory.open_staging(row) as staging:
                if summary_row := self._find_summary_row(row, row_hash):  # written by a concurrent run
                    return summary_row
                start = time.perf_counter()
                outcome = process_row(row, staging)
                seconds = round(time.perf_counter() - start, 2)
                summary_row = self._build_summary_row(row, outcome) | {"seconds": seconds}
                provenance = self.provenance | {"inputs": file_hashes}
                self.directory.publish_row(row, row_hash, staging, summary_row, provenance)
                return summary_row
        except Exception as error:  # any error fails this row only
            return self.record_failure(row, _describe_error(row, error).replace(str(staging), str(self.directory.path)))

    def find_result(self, row: Row) -> SummaryRow | None:
        """Return the summary row of a reusable result for `row`, if there is one."""
        with suppress(InputError):
            return self._find_summary_row(row, self.hash_row(row)[0])
        return None

    def record_failure(self, row: Row, cause: str) -> SummaryRow:
        """Mark `row` as failed, and return its summary row."""
        summary_row = self._build_summary_row(row, Outcome("failed", cause))
        with suppress(OSError):  # on a full disk, the cause must still reach the user
            self.directory.update_record(row.id, run_hash=self.directory.run_hash, failure=summary_row)
        return summary_row

    def _find_summary_row(self, row: Row, row_hash: str) -> SummaryRow | None:
        if not (record := self.directory.find_result(row, row_hash)):
            return None
        self.directory.update_record(row.id, run_hash=self.directory.run_hash, failure=None, superseded_by="")
        return record.result

    def _build_summary_row(self, row: Row, outcome: Outcome) -> SummaryRow:
        cells = {"id": row.id, "status": outcome.status, "message": outcome.message}
        return cells | outcome.columns | row.get_metadata() | get_path_cells(row) | {"run": self.directory.run_id}


def get_path_cells(row: Row) -> dict[str, str]:
    """Return the row's input paths by manifest column, with which a result can become an atlas."""
    modalities = {f"image_{name}": path for name, path in row.modalities.items()}
    paths = {"image": row.image, **modalities, "mask": row.mask, "landmarks": row.landmarks}
    return {column: str(path) for column, path in paths.items() if path}


def has_same_image(first: Row, second: Row) -> bool:
    return (first.series, first.frame) == (
        second.series,
        second.frame,
    ) and first.image.resolve() == second.image.resolve()


def _describe_error(row: Row, error: Exception) -> str:
    if isinstance(error, FusionEngineError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"{row.image}: {format_memory_error(error)}"
    return f"{row.image}: {type(error).__name__}: {error}"
