"""Detect outputs that changed after a run wrote them, and back up those that a run replaces."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pathlib import Path

from fusion_engine.io.atomic import wrap_write_errors, write_atomically
from fusion_engine.io.reading import read_volume
from fusion_engine.io.registry import get_extension
from fusion_engine.jobs.batch.hashing import hash_path

log = logging.getLogger(__name__)

BACKUP_DIRECTORY = "replaced-edits"


class FileState(Enum):
    INTACT = auto()
    EDITED = auto()
    CORRUPT = auto()  # changed and unreadable, as after an interrupted copy
    MISSING = auto()


def is_directory_output(path: Path) -> bool:
    """Return whether `path` is a directory that holds one image, and is hashed, moved and deleted as one file."""
    return path.suffix == ".zarr" and path.is_dir()


def iter_outputs(directory: Path) -> Iterator[Path]:
    """Yield the outputs under `directory`, in sorted order."""
    for path in sorted(directory.iterdir()):
        yield from [path] if path.is_file() or is_directory_output(path) else iter_outputs(path)


def remove_output(path: Path) -> None:
    if is_directory_output(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def get_file_state(path: Path, expected_hash: str | None) -> FileState:
    """Compare the file `path` with the hash that it had when it was written; None if that is unknown."""
    if not (path.is_file() or is_directory_output(path)):
        return FileState.MISSING
    if hash_path(path) == expected_hash:
        return FileState.INTACT
    if path.is_dir():  # it may be too large to read
        return FileState.EDITED
    try:
        if get_extension(path):
            read_volume(path)
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
    except ValueError:  # InputError is one
        return FileState.CORRUPT
    return FileState.EDITED if path.stat().st_size else FileState.CORRUPT


def list_modified_files(directory: Path, names: Iterable[str], reference: Path) -> list[str]:
    """List those of `names` that were written later than the file `reference`, which is cheaper than hashing."""
    time = reference.stat().st_mtime_ns
    return [name for name in names if (directory / name).exists() and get_modification_time(directory / name) > time]


def get_modification_time(path: Path) -> int:
    """Return the latest modification time of a file, or of a directory and its content, in nanoseconds."""
    return max(entry.stat().st_mtime_ns for entry in (path, *(path.rglob("*") if path.is_dir() else ())))


def copy_output(source: Path, destination: Path) -> None:
    """Copy a file or an OME-Zarr directory atomically."""
    with write_atomically(destination) as staged_path:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, staged_path)


def back_up_file(directory: Path, name: str, reason: str) -> None:
    """Copy the file `name` to `BACKUP_DIRECTORY`, under a hash of its content, and log a warning with `reason`."""
    path = directory / name
    with wrap_write_errors(path):
        backup_path = directory / BACKUP_DIRECTORY / hash_path(path)[:10] / name
        copy_output(path, backup_path)
        os.utime(backup_path, (path.stat().st_atime, path.stat().st_mtime))
    log.warning("%s %s; the previous file is saved as %s", path, reason, backup_path)
