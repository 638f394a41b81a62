"""The container format of models and atlas libraries: a zip file of JSON and arrays, never a pickle."""

import json
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fusion_engine.core.limits import MAX_ARCHIVE_BYTES, MAX_DEFLATE_RATIO, MAX_TEXT_BYTES
from fusion_engine.io.atomic import write_atomically
from fusion_engine.io.migration import Migrations, migrate_content
from fusion_engine.io.names import SPREADSHEET_EXTENSIONS
from fusion_engine.io.unsupported import check_extension
from fusion_engine.io.validation import check_exists, wrap_read_errors
from fusion_engine.runtime.errors import InputError

_INDEX_NAME = "fusion-engine.json"

type ArchiveContent = tuple[dict[str, Any], dict[str, np.ndarray]]  # metadata, and arrays by name


def save_archive(
    path: Path | str, kind: str, version: int, metadata: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """Save metadata and arrays atomically. `kind` names the file type in messages. Equal content gives equal bytes."""
    index = json.dumps({"kind": kind, "version": version, "metadata": metadata}, default=_to_json_value)
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_INDEX_NAME), index)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def load_archive(
    path: Path | str, kind: str, version: int, migrations: Migrations[ArchiveContent] | None = None
) -> ArchiveContent:
    """Load the metadata and arrays of an archive, upgraded to `version` by `migrations`.

    Only the container is validated here. The caller validates the content, under `wrap_read_errors`.
    """
    path = Path(path)
    with _open_archive(path, kind) as (archive, index):
        if index["kind"] != kind:
            raise InputError(f"{path}: expected archive kind {kind!r}, got {index['kind']!r}")
        members = [member for member in archive.infolist() if member.filename != _INDEX_NAME]
        arrays = {member.filename[:-4]: _read_array(archive, member) for member in members}
        return migrate_content(path, (dict(index["metadata"]), arrays), index["version"], version, migrations or {})


def read_archive_kind(path: Path) -> tuple[str, int]:
    """Return the kind and the format version of an archive."""
    with _open_archive(path, "model or library") as (_, index):
        return str(index["kind"]), int(index["version"])


@contextmanager
def _open_archive(path: Path, kind: str) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """Yield the zip file and its index, under `wrap_read_errors`. `kind` names the expected type in messages."""
    check_exists(path)
    if not is_archive(path):
        raise InputError(f"{path}: is not a fusion-engine {kind}")
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        if _INDEX_NAME not in archive.namelist():
            check_extension(path)
            raise InputError(f"{path}: is not a fusion-engine {kind}")
        declared_bytes = sum(member.file_size for member in archive.infolist())
        max_bytes = min(MAX_ARCHIVE_BYTES, path.stat().st_size * MAX_DEFLATE_RATIO)
        if declared_bytes > max_bytes or archive.getinfo(_INDEX_NAME).file_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: declares {declared_bytes:,} uncompressed bytes, over the limit for its size")
        yield archive, json.loads(archive.read(_INDEX_NAME))


def require_valid(condition: object, description: str) -> None:
    """Reject a part of a loaded archive unless `condition` holds. Call it under `wrap_read_errors`."""
    if not condition:
        raise ValueError(f"it has invalid {description}")


def validate_array(
    array: np.ndarray, name: str, shape: Sequence[int | None], dtype: DTypeLike | None = None
) -> np.ndarray:
    """Return a loaded array in C order, after checking its shape, its dtype and that its values are finite.

    None in `shape` accepts any length on that axis, and `dtype=None` any dtype. Call it under `wrap_read_errors`.
    """
    has_shape = array.ndim == len(shape) and all(size in (None, actual) for size, actual in zip(shape, array.shape))
    require_valid(has_shape, f"{name}: expected shape {tuple(shape)}, got {array.shape}")
    require_valid(dtype is None or array.dtype == dtype, f"{name}: unexpected dtype {array.dtype}")
    require_valid(array.dtype.kind in "biu" or np.isfinite(array).all(), f"{name}: NaN or infinite values")
    return np.ascontiguousarray(array)


def is_archive(path: Path | str) -> bool:
    """Return whether `path` starts like an archive. A corrupt one counts, so that loading reports the cause."""
    path = Path(path)
    if not path.is_file() or path.suffix.lower() in SPREADSHEET_EXTENSIONS:  # spreadsheets are zip files too
        return False
    with wrap_read_errors(path), path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """Read one array after checking its size, because `np.load` allocates whatever the header declares."""
    with archive.open(member) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if file.tell() + math.prod(shape) * dtype.itemsize != member.file_size or dtype.hasobject:
            raise ValueError(f"{member.filename} is not a numeric array of its declared size")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _to_json_value(value: np.ndarray | np.generic) -> object:
    return value.tolist()
