"""Read the summary.csv of a run and the origin of its results, for the commands that analyse them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from fusion_engine.io.atomic import write_atomically
from fusion_engine.io.registry import is_image
from fusion_engine.io.result_formats import RESULT_FORMATS
from fusion_engine.io.tables import read_records, read_text
from fusion_engine.io.validation import check_exists
from fusion_engine.jobs.batch.hashing import hash_path
from fusion_engine.jobs.batch.records import STATE_DIRECTORY, read_all_records
from fusion_engine.runtime.errors import InputError

SUMMARY_FILE = "summary.csv"
STRUCTURES_FILE = "structures.csv"
RUN_FILE = "run.json"
REVIEW_COLUMN = "review"  # generated empty; the user's decision in it is dropped when the result is replaced
ACCEPTED, REJECTED = "accepted", "rejected"
_REQUIRED_COLUMNS = ("id", "status", "message", "image")
_SYNCHRONIZED_DIRECTORY = Path(STATE_DIRECTORY, "synchronized")  # has a file with the hash of each such result


@dataclass(frozen=True)
class Origin:
    """Which run wrote an output file, and what has happened to the file since."""

    id: str  # the target's, even if a spreadsheet has reformatted it in summary.csv
    run: str  # the value of the `run` column
    is_edited: bool = False
    superseded_by: str = ""  # the run whose --overwrite has not replaced the file: interrupted, running or failed
    review: str = ""  # the user's decision in summary.csv, in lower case
    pending_edit: str = ""  # the name of another format of these labels, if it has an edit that they may lack


def read_summary(path: Path) -> dict[str, dict[str, str]]:
    """Return the rows by id, or an empty dict if `path` does not exist or is not a summary."""
    if not path.is_file() or is_image(path):
        return {}
    columns, records = read_records(path, read_text(path), _REQUIRED_COLUMNS)
    is_summary = set(_REQUIRED_COLUMNS) <= set(columns)
    return {record.cells["id"]: record.cells for record in records} if is_summary else {}


def read_run_summary(directory: Path) -> dict[str, dict[str, str]]:
    """Return the rows of the summary in `directory` by id. Raise `InputError` if it is missing or is not a summary."""
    check_exists(path := directory / SUMMARY_FILE)
    if not (summary := read_summary(path)):
        raise InputError(f"{path}: expected rows with id, status, message and image")
    return summary


def find_origins(files: Iterable[Path]) -> dict[Path, Origin]:
    """Return the origin of each of `files` that a batch wrote, in any output directory; other files are omitted.

    It reads the resume records and hashes the files, so it is correct even if the run was killed.
    """
    index_directory, origins = cache(_index_outputs), {}
    for file in files:
        path = file.resolve()
        if path.exists() and (entry := index_directory(path.parent).get(path.name)):
            origin, file_hash = entry
            origin = replace(origin, pending_edit=_find_pending_edit(path, index_directory(path.parent)))
            origins[file] = replace(origin, is_edited=hash_path(path) != file_hash) if file_hash else origin
    return origins


def is_synchronized(path: Path) -> bool:
    """Return whether the result `path` is unchanged since `mark_synchronized`."""
    hash_file = path.parent / _SYNCHRONIZED_DIRECTORY / path.name
    return hash_file.is_file() and hash_file.read_bytes() == hash_path(path).encode()


def mark_synchronized(path: Path) -> None:
    """Record that the result `path` has the same labels as its other formats."""
    with write_atomically(path.parent / _SYNCHRONIZED_DIRECTORY / path.name) as staged_path:
        staged_path.write_text(hash_path(path))


def _find_pending_edit(path: Path, outputs: Mapping[str, tuple[Origin, str | None]]) -> str:
    """Return the name of another format of the NIfTI result `path` that has an unsynchronized edit, or ""."""
    stem = path.name.removesuffix(RESULT_FORMATS["nifti"])
    for name in (stem + suffix for suffix in RESULT_FORMATS.values()):
        is_other_output = name != path.name and name in outputs and (other := path.with_name(name)).is_file()
        if is_other_output and hash_path(other) != outputs[name][1] and not is_synchronized(other):
            return name
    return ""


def _index_outputs(directory: Path) -> dict[str, tuple[Origin, str | None]]:
    """Return the origin and the original hash of each output, by file name."""
    outputs: dict[str, tuple[Origin, str | None]] = {}
    reviews: dict[tuple[str, str], str] = {}
    with suppress(InputError):  # summary.csv is the only source if the directory was copied without its records
        for row_id, row in read_summary(directory / SUMMARY_FILE).items():
            if row.get("run") and row.get("labels"):
                review = reviews[row["run"], row["labels"]] = row.get(REVIEW_COLUMN, "").lower()
                origin = Origin(row_id, row["run"], bool(row.get("edited")), row.get("superseded_by", ""), review)
                outputs[row["labels"]] = origin, None
    for record in read_all_records(directory).values():
        if record.result:
            superseded_by = record.failure["run"] if record.failure else record.superseded_by
            review = reviews.get((record.result["run"], record.result.get("labels", "")), "")
            origin = Origin(record.result["id"], record.result["run"], False, superseded_by, review)
            outputs |= {name: (origin, file_hash) for name, file_hash in record.outputs.items()}
    return outputs
