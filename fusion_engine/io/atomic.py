"""Atomic writes: a file appears complete under its final name, or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fusion_engine.io.registry import get_extension, get_format_name, is_paired, is_zarr_store
from fusion_engine.runtime.errors import FusionEngineError, OutputError
from fusion_engine.runtime.interrupts import guarantee_cleanup


@contextmanager
def write_atomically(path: Path | str) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` unless the block raises.

    The temporary path has the same extension, and is in a hidden directory beside `path`. Other files that the
    block writes there, such as a header's data file, are moved first. An OME-Zarr directory counts as one file.
    """
    path = Path(path)
    with wrap_write_errors(path):
        is_store = get_format_name(path) == "ome_zarr" and is_zarr_store(path)
        if path.exists() and not (path.is_file() or is_store):
            raise OutputError(f"{path}: is a directory or a device; expected a file path")
        path.parent.mkdir(parents=True, exist_ok=True)
        staging_directory = Path(tempfile.mkdtemp(prefix=".partial-", dir=path.parent))
        # Hide incomplete files from recursive searches. Only a header needs its final name, to name its data file.
        name = path.name if is_paired(path) else f"partial{get_extension(path) or path.suffix}"
        temporary_path = staging_directory / name
        with guarantee_cleanup(lambda: shutil.rmtree(staging_directory, ignore_errors=True)):
            try:
                yield temporary_path
                written_files = sorted(staging_directory.iterdir(), key=lambda file: file == temporary_path)
                for file in filter(Path.is_file, staging_directory.rglob("*")):
                    with file.open("r+b") as stream:
                        os.fsync(stream.fileno())  # a network file system may report a full disk only here
                if is_store and temporary_path.exists():  # a rename cannot replace a directory
                    path.replace(staging_directory / "previous")
                for file in written_files:
                    file.replace(path if file == temporary_path else path.with_name(file.name))
            except OutputError as error:  # a nested writer names the temporary path
                raise OutputError(str(error).replace(str(temporary_path), str(path))) from error


def check_writable(directory: Path | str) -> None:
    """Create `directory` if it is missing, and raise `OutputError` if it is not writable."""
    with wrap_write_errors(Path(directory)):
        Path(directory).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` into an `OutputError` that names `path`."""
    try:
        yield
    except FusionEngineError:
        raise
    except OSError as error:
        cause = "a parent path is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise OutputError(f"{path}: cannot be written: {cause or error}") from error
