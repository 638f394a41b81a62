"""Keep the formats of one result equal after a person has corrected any of them."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fusion_engine.core.images import Image, LabelMap
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.label_names import to_name_key
from fusion_engine.imaging.regridding import align_labels
from fusion_engine.io.label_legends import COLOR_TABLE_NAMES
from fusion_engine.io.manifest import Row
from fusion_engine.io.reading import read_label_frames
from fusion_engine.io.result_formats import RESULT_FORMATS, write_result
from fusion_engine.io.scans import load_frames
from fusion_engine.jobs.batch.edits import back_up_file
from fusion_engine.jobs.batch.summary import find_origins, is_synchronized, mark_synchronized
from fusion_engine.jobs.evaluation.run_results import read_run_legend
from fusion_engine.runtime.errors import InputError

log = logging.getLogger(__name__)

_MAX_NAME_BYTES = 64  # in DICOM


def synchronize_formats(directory: Path, rows: Sequence[Row], source: Path | None = None) -> None:
    """Write each result's `source`, by default its most recently edited file, in its other formats.

    A replaced edit is backed up.
    """
    files = {
        row.id: {
            name: path for name, suffix in RESULT_FORMATS.items() if (path := directory / (row.stem + suffix)).is_file()
        }
        for row in rows
    }
    origins = find_origins(path for paths in files.values() if len(paths) > 1 for path in paths.values())
    for row in rows:
        paths = list(files[row.id].values())
        edited = [path for path in paths if path in origins and origins[path].is_edited]
        if edited and (changed := [path for path in paths if not is_synchronized(path)]):
            pending = [path for path in edited if path in changed]
            newest = max(pending or edited, key=lambda path: path.stat().st_mtime_ns)
            _copy_edit(row, files[row.id], source or newest, pending, read_run_legend(directory))


def _copy_edit(row: Row, files: Mapping[str, Path], source: Path, pending: Sequence[Path], legend: LabelLegend) -> None:
    image = load_frames(row)[0].image
    frames = _match_names(_read_result(source, row, image), legend)
    values = [frame.to_values() for frame in frames]
    for name, path in files.items():
        if path == source or np.array_equal([frame.to_values() for frame in _read_result(path, row, image)], values):
            continue
        if path in pending:
            back_up_file(path.parent, path.name, f"is older than the edit of {source.name}, and is replaced")
        write_result(name, path, frames, image, row, legend)
        mark_synchronized(path)  # at once, or an interruption would leave it as the most recent edit
        log.info("%s now has the labels of %s", path, source.name)
    for path in files.values():
        mark_synchronized(path)


def _read_result(path: Path, row: Row, image: Image) -> list[LabelMap]:
    return [align_labels(frame, image) for frame in read_label_frames(path, row.frame, row.image, row.series)]


def _match_names(frames: Sequence[LabelMap], legend: LabelLegend) -> list[LabelMap]:
    """Give each segment the value that its name has in the run's `legend`, since an editor may renumber them."""
    keys, mapping = {value: _to_stored_key(legend.get_name(value)) for value in legend.values}, {}
    for value, name in frames[0].names.items() if legend else ():
        candidates = [other for other, key in keys.items() if key == _to_stored_key(name)]
        if len(candidates) != 1 and value not in candidates:
            cause = "is the name of several labels" if candidates else "is not a label"
            raise InputError(
                f"{frames[0].name}: its segment {name!r} {cause} of the run; "
                f"rename it, or edit the names in {COLOR_TABLE_NAMES[0]}"
            )
        mapping[value] = value if value in candidates else candidates[0]
    return [frame.replace_values(mapping).with_legend(legend) for frame in frames]


def _to_stored_key(name: str) -> str:
    """Return the comparable form of what DICOM can store of `name`."""
    return to_name_key(name.replace("\\", "/").encode()[:_MAX_NAME_BYTES].decode(errors="ignore"))
