"""The output directory of a batch.

A target's outputs are written to a hidden staging directory and then renamed, under a lock per target. Its record
lets a later run tell results to reuse from results to recompute, and both from files that it must not replace.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fusion_engine.io.atomic import wrap_write_errors
from fusion_engine.io.manifest import Row
from fusion_engine.io.overwrite import InputFiles
from fusion_engine.jobs.batch.edits import FileState, back_up_file, get_file_state, iter_outputs, remove_output
from fusion_engine.jobs.batch.hashing import hash_path
from fusion_engine.jobs.batch.locking import acquire_file_lock, acquire_run_lock, get_staging_root, probe_locks
from fusion_engine.jobs.batch.records import (
    STATE_DIRECTORY,
    Record,
    SummaryRow,
    format_run_id,
    get_record_path,
    read_record,
    write_record,
)
from fusion_engine.jobs.batch.summary import RUN_FILE, SUMMARY_FILE
from fusion_engine.jobs.outputs import make_overwrite_error
from fusion_engine.runtime.errors import OutputError
from fusion_engine.runtime.pool import check_cancelled

_COMMIT_TIMEOUT_SECONDS = 600  # the lock is held only to rename files or to write the summary


@dataclass(frozen=True)
class ResultDirectory:
    """One run's access to an output directory. File `names` are relative to `path`."""

    path: Path
    overwrite: bool
    inputs: InputFiles  # never replaced, even with `overwrite`
    run_hash: str
    run_lock: Path | None = None  # set by `acquire_lock`
    has_locks: bool = True  # whether the file system supports them, as this machine mounts it

    @property
    def run_id(self) -> str:
        return format_run_id(self.run_hash)

    @contextmanager
    def acquire_lock(self) -> Iterator[Self]:
        """Yield a copy that holds the run lock, without which nothing can be written."""
        state_directory = self.path / STATE_DIRECTORY
        for name in (SUMMARY_FILE, RUN_FILE):
            self.inputs.check_output(self.path / name)
            if (self.path / name).exists() and not state_directory.exists():
                self._reject_existing(name)
                if name == SUMMARY_FILE:  # without records, its edits cannot be told from its results
                    back_up_file(self.path, name, "is replaced")
                    (self.path / name).unlink()
        with wrap_write_errors(state_directory):
            state_directory.mkdir(exist_ok=True)
        has_locks = probe_locks(self.path)
        with acquire_run_lock(state_directory, self.run_hash, has_locks) as run_lock:
            yield replace(self, run_lock=run_lock, has_locks=has_locks)

    def acquire_commit_lock(self) -> AbstractContextManager[None]:
        """Lock the records, the summary and the final paths against all other threads and processes."""
        return acquire_file_lock(self.path / STATE_DIRECTORY / "summary.lock", self.has_locks, _COMMIT_TIMEOUT_SECONDS)

    def is_active(self) -> bool:
        """Return whether the run may write: a cluster's workers and the pool's threads can outlive it."""
        return self.run_lock is not None and self.run_lock.exists()

    def revoke_lock(self) -> None:
        """End the run for every thread and worker. Call it under the commit lock."""
        if self.run_lock:
            with suppress(PermissionError):  # Windows cannot delete a locked file
                self.run_lock.unlink(missing_ok=True)

    def has_results(self, names: Iterable[str]) -> bool:
        return any((self.path / name).exists() for name in names)

    def read_record(self, row_id: str) -> Record:
        return read_record(get_record_path(self.path, row_id))

    def update_record(self, row_id: str, **changes: Any) -> None:
        """Set fields of a record, unless the run has ended."""
        record = self.read_record(row_id)
        if replace(record, **changes) != record:
            with self.acquire_commit_lock():
                if self.is_active():
                    write_record(get_record_path(self.path, row_id), replace(self.read_record(row_id), **changes))

    def find_result(self, row: Row, row_hash: str) -> Record | None:
        """Return the record of a complete result with the same `row_hash`, with its current `edited` files.

        With `overwrite`, an edited result does not count.
        """
        record = self.read_record(row.id)
        if record.row_hash != row_hash:
            return None
        states = self._get_file_states(record.outputs)
        if set(states.values()) <= ({FileState.INTACT} if self.overwrite else {FileState.INTACT, FileState.EDITED}):
            return replace(record, edited=[name for name in states if states[name] is FileState.EDITED])
        return None

    def check_replaceable(self, row: Row, row_hash: str, names: Iterable[str]) -> None:
        """Reject an input among `names` and, without `overwrite`, a file that this configuration did not write."""
        record = self.read_record(row.id)
        for name in names:
            self.inputs.check_output(self.path / name)
            if not (record.is_corrupt or (record.row_hash == row_hash and name in record.outputs)):
                self._reject_existing(name)

    @contextmanager
    def open_staging(self, row: Row) -> Iterator[Path]:
        """Lock `row` against concurrent runs, and yield an empty staging directory for its outputs."""
        staging_root = get_staging_root(self._require_lock())
        with acquire_file_lock(get_record_path(self.path, row.id).with_suffix(".lock"), self.has_locks):
            with wrap_write_errors(self.path):
                staging = Path(tempfile.mkdtemp(dir=staging_root))
            try:
                yield staging
            finally:
                shutil.rmtree(staging if self.is_active() else staging_root, ignore_errors=True)

    def publish_row(
        self, row: Row, row_hash: str, staging: Path, summary_row: SummaryRow, provenance: dict[str, Any]
    ) -> None:
        """Move the outputs of `row` from `staging` to their final paths, in place of its previous result.

        An edited file stays unless `overwrite`. A changed file is backed up before it is replaced.
        """
        self._require_lock()
        hashes = {path.relative_to(staging).as_posix(): hash_path(path) for path in iter_outputs(staging)}
        self.check_replaceable(row, row_hash, hashes)
        edited, obsolete = self._prepare_replacement(self.read_record(row.id), hashes)
        staged_record = staging.with_suffix(".json")
        record = Record(self.run_hash, row_hash, hashes, summary_row, edited=edited, provenance=provenance)
        write_record(staged_record, record)
        with self.acquire_commit_lock(), wrap_write_errors(self.path):
            self._require_lock()
            # In this order, a kill at any point leaves only files that the record describes.
            for name in obsolete:
                remove_output(self.path / name)
            os.replace(staged_record, get_record_path(self.path, row.id))
            for name in sorted(hashes, key=lambda name: name.endswith(".csv")):  # a manifest after its files
                if name not in edited:
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(staging / name, self.path / name)

    def _prepare_replacement(self, previous: Record, hashes: dict[str, str]) -> tuple[list[str], list[str]]:
        """Back up the changed files that new outputs replace. Return the edited files to keep, and those to delete."""
        edited, obsolete = [], [name for name in hashes if name not in previous.outputs]
        for name, state in self._get_file_states(hashes if previous.is_corrupt else previous.outputs).items():
            if state is FileState.EDITED and not (self.overwrite or previous.is_corrupt):
                edited.append(name)
                continue
            self.inputs.check_output(self.path / name)
            if state is FileState.CORRUPT:
                back_up_file(self.path, name, "is unreadable, and is replaced")
            elif state is FileState.EDITED:
                cause = "has a corrupt resume record" if previous.is_corrupt else "was edited"
                back_up_file(self.path, name, f"{cause}, and is replaced")
            obsolete.append(name)
        return edited, obsolete

    def _get_file_states(self, hashes: dict[str, str]) -> dict[str, FileState]:
        return {name: get_file_state(self.path / name, file_hash) for name, file_hash in hashes.items()}

    def _require_lock(self) -> Path:
        check_cancelled()
        if self.run_lock is None or not self.is_active():
            raise OutputError(
                f"{self.path}: this run's lock file is gone: the run has ended, or a run with other settings "
                "took over the directory because the file system does not share locks between machines"
            )
        return self.run_lock

    def _reject_existing(self, name: str) -> None:
        if (self.path / name).exists() and not self.overwrite:
            raise make_overwrite_error(self.path / name)
