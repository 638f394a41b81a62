"""Save and load strokes as the label TIFF that `train --unlabelled 0` reads, and back them up."""

import hashlib
from datetime import datetime
from pathlib import Path

import numpy as np
import platformdirs
import tifffile

from fusion_engine.imaging.conversion import get_label_values
from fusion_engine.io.atomic import write_atomically
from fusion_engine.io.names import escape_file_name
from fusion_engine.io.reading import read_volume
from fusion_engine.runtime.errors import InputError, UsageError

MAX_CLASS = 255
_MAX_NAME_LENGTH = 60


def get_backup_directory() -> Path:
    return platformdirs.user_state_path("fusion-engine") / "strokes"


def write_strokes(path: Path, strokes: np.ndarray) -> None:
    """Write (frame, z, y, x) `strokes`."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        raise UsageError(f"{path}: strokes are saved as TIFF; end the name in .tif")
    with write_atomically(path) as staged_path:
        values = strokes.astype(np.uint8, copy=False)
        tifffile.imwrite(staged_path, values, imagej=True, metadata={"axes": "TZYX"}, compression="zlib")


def read_strokes(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Read a label file as strokes of the (frame, z, y, x) `shape`."""
    volume = read_volume(path)
    values = np.stack([get_label_values(volume.get_frame(index)) for index in range(len(volume.values))])
    if values.squeeze().shape != (expected := tuple(side for side in shape if side > 1)):
        raise InputError(f"{path}: has the shape {values.squeeze().shape}, but the image has {expected}")
    if not np.array_equal(strokes := np.nan_to_num(values).astype(np.uint8), values):
        raise InputError(f"{path}: strokes must be whole numbers from 0 to {MAX_CLASS}")
    return strokes.reshape(shape)


class StrokeBackup:
    """The backup file of one strokes layer. No other layer or session ever writes to it."""

    def __init__(self, image_name: str) -> None:
        name = escape_file_name(image_name[:_MAX_NAME_LENGTH])
        self.path = get_backup_directory() / f"{datetime.now():%Y-%m-%d_%H%M%S_%f}_{name}.tif"
        self._written_hash = b""

    def write(self, strokes: np.ndarray) -> None:
        """Write (frame, z, y, x) `strokes`. Empty ones are skipped, in case they were erased by mistake."""
        is_painted = strokes.any(axis=(2, 3))
        strokes_hash = hashlib.sha256(is_painted.tobytes() + strokes[is_painted].tobytes()).digest()
        if is_painted.any() and strokes_hash != self._written_hash:
            write_strokes(self.path, strokes)
            self._written_hash = strokes_hash
