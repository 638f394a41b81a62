"""A list of slices in a temporary file, so that memory use does not depend on the depth of a stack."""

import tempfile
import threading
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from fusion_engine.io.atomic import wrap_write_errors

_MAX_MEMORY_BYTES = 2**25  # a smaller spool never touches the disk


class SliceSpool:
    """An append-only, thread-safe list of arrays of one `shape` and `dtype`, in a file in `directory`."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, directory: Path | None = None) -> None:
        self._shape, self._dtype, self._directory = shape, dtype, directory or Path(tempfile.gettempdir())
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES, dir=str(self._directory))  # noqa: SIM115
        self._lock, self._length = threading.Lock(), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with wrap_write_errors(self._directory):
            self._file.close()

    def __len__(self) -> int:
        return self._length

    def append_slice(self, plane: np.ndarray) -> None:
        plane = np.ascontiguousarray(plane, self._dtype)
        with self._lock, wrap_write_errors(self._directory):
            if (self._length + 1) * plane.nbytes > _MAX_MEMORY_BYTES:
                self._file.rollover()  # `write` would first copy the slice into memory
            self._file.seek(self._length * plane.nbytes)
            self._file.write(plane.data)
            self._length += 1

    def read_slice(self, index: int) -> np.ndarray:
        plane = np.empty(self._shape, self._dtype)
        with self._lock, wrap_write_errors(self._directory):
            self._file.seek(range(self._length)[index] * plane.nbytes)
            self._file.readinto(plane.data)
        return plane
