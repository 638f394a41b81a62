"""Files that describe a whole run, such as structures.csv, joined from one part per target.

A part is an output of its target, in the state directory, so resumed runs, shards and clusters give the same file.
"""

import csv
import filecmp
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from fusion_engine.io.atomic import write_atomically
from fusion_engine.io.manifest import Row
from fusion_engine.jobs.batch.edits import back_up_file
from fusion_engine.jobs.batch.hashing import hash_path
from fusion_engine.jobs.batch.records import STATE_DIRECTORY
from fusion_engine.jobs.batch.results import ResultDirectory

_PART_DIRECTORY = PurePosixPath(STATE_DIRECTORY, "parts")
_HASH_SUFFIX = ".sha256"  # of the file that holds the hash of a joined file as it was written


def get_part_path(staging: Path, row: Row, name: str) -> Path:
    """Return the path in `staging` for the row's part of the run's file `name`, and create its directory.

    The parts of a .csv file are concatenated. Of any other file, such as a colour table, the first is copied.
    """
    directory = staging / _PART_DIRECTORY / row.stem
    directory.mkdir(parents=True, exist_ok=True)
    return directory / name


def write_joined_tables(directory: ResultDirectory, ids: Sequence[str]) -> None:
    """Join the parts of the results `ids`, in that order, and delete the joined files that have no part left."""
    parts: dict[str, dict[Path, bool]] = defaultdict(dict)  # by file name: whether each part's result was edited
    for record in map(directory.read_record, ids):
        for name in map(PurePosixPath, record.outputs):
            if name.is_relative_to(_PART_DIRECTORY) and (directory.path / name).is_file():
                parts[name.name][directory.path / name] = bool(record.edited)
    written_names = [path.stem for path in (directory.path / STATE_DIRECTORY).glob(f"*{_HASH_SUFFIX}")]
    for file_name in dict.fromkeys([*parts, *written_names]):
        _replace_joined_file(directory, file_name, parts[file_name])


def _replace_joined_file(directory: ResultDirectory, name: str, parts: dict[Path, bool]) -> None:
    path, hash_file = directory.path / name, directory.path / STATE_DIRECTORY / (name + _HASH_SUFFIX)
    directory.inputs.check_output(path)
    is_modified = path.is_file() and not (hash_file.exists() and hash_file.read_text() == hash_path(path))
    if not parts:
        if not is_modified:
            path.unlink(missing_ok=True)
        hash_file.unlink()
        return
    with write_atomically(path) as staged_path:
        if path.suffix == ".csv":
            _concatenate_tables(parts, staged_path)
        else:
            shutil.copyfile(next(iter(parts)), staged_path)
        new_hash = hash_path(staged_path)
        if is_modified and hash_file.exists() and hash_file.read_text() == new_hash:
            shutil.copyfile(path, staged_path)  # no result changed, so the user's edits stay
        elif is_modified and not filecmp.cmp(path, staged_path, shallow=False):
            back_up_file(directory.path, name, "was edited, and is replaced")
    hash_file.write_text(new_hash)


def _concatenate_tables(parts: dict[Path, bool], path: Path) -> None:
    """Write the rows of `parts` under the union of their columns. Those of an edited result are marked as outdated."""
    columns: dict[str, None] = {}
    for part in parts:
        with part.open(encoding="utf-8", newline="") as file:
            columns |= dict.fromkeys(next(csv.reader(file), []))
    with path.open("w", encoding="utf-8", newline="") as output:
        writer = csv.DictWriter(output, [*columns, *["edited"] * any(parts.values())])
        writer.writeheader()
        for part, is_edited in parts.items():
            note = {"edited": "the labels were edited after this row was measured"} if is_edited else {}
            with part.open(encoding="utf-8", newline="") as file:
                writer.writerows(row | note for row in csv.DictReader(file))
