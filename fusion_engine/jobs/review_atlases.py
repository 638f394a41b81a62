"""Append reviewed cases to a manifest of atlases, with their own copies of the labels."""

import csv
import io
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fusion_engine.io.atomic import write_atomically
from fusion_engine.io.manifest import Row, read_manifest
from fusion_engine.io.reading import read_volume
from fusion_engine.io.registry import get_extension, is_paired
from fusion_engine.io.tables import escape_formula, find_header, read_text
from fusion_engine.io.writing import write_image, write_labels
from fusion_engine.jobs.batch.edits import back_up_file, copy_output, get_modification_time
from fusion_engine.jobs.batch.rows import get_path_cells, has_same_image
from fusion_engine.jobs.batch.summary import read_summary
from fusion_engine.jobs.evaluation.run_results import RunResults
from fusion_engine.runtime.errors import InputError, UsageError

log = logging.getLogger(__name__)

_OPTIONAL_COLUMNS = ("id", "subject", "phase", "landmarks")  # an atlas is valid without them
_NAMED_EXTENSION = ".seg.nrrd"


def append_atlases(manifest: Path, rows: Sequence[Row], summary: Mapping[str, Mapping[str, str]]) -> None:
    """Append those of `rows`, which are results in `summary`, that `manifest` lacks, and copy the labels of all."""
    if read_summary(manifest):
        raise UsageError(f"{manifest}: is the summary of a run; give a manifest of atlases, or a new file name")
    copy_directory = manifest.absolute().with_name(f"{manifest.stem}_labels")
    copies = {row.id: copy_directory / (row.stem + _choose_extension(row, summary.get(row.id, {}))) for row in rows}
    existing = read_manifest(manifest) if manifest.exists() else []
    new_rows = [
        # A target's `annotated_labels` describe its truth. Its result has every label.
        replace(row, labels=copies[row.id], annotated_values=None, annotated_names=())
        for row in sorted(rows, key=lambda row: row.index)
        if _is_new_atlas(row, copies[row.id], existing)
    ]
    text = _append_rows(manifest, read_text(manifest) if existing else "", new_rows)
    with write_atomically(manifest) as staged_path:
        has_byte_order_mark = manifest.exists() and manifest.read_bytes().startswith(b"\xef\xbb\xbf")
        staged_path.write_bytes(text.encode("utf-8-sig" if has_byte_order_mark else "utf-8"))
        try:
            read_manifest(staged_path, manifest.parent)
        except InputError as error:  # without an id column, two images may have the same default id
            reason = str(error).replace(str(staged_path), str(manifest))
            raise InputError(f"these cases would make the manifest invalid: {reason}") from error
        results = RunResults(row.get_labels_path() for row in rows)
        for row in rows:
            _copy_labels(row.get_labels_path(), copies[row.id], results)


def _choose_extension(row: Row, cells: Mapping[str, str]) -> str:
    """Return the extension of the row's copy. Atlases with named segments are matched by name, so it keeps them."""
    extension = get_extension(row.get_labels_path())
    return _NAMED_EXTENSION if extension == ".nii.gz" and cells.get("label_names") else extension


def _copy_labels(source: Path, copy_path: Path, results: RunResults) -> None:
    """Copy the result `source`, unless the existing copy is equal or more recent. A replaced copy is backed up."""
    if copy_path.exists():
        if np.array_equal(read_volume(source).values, read_volume(copy_path).values):
            return
        if get_modification_time(copy_path) > get_modification_time(source):
            log.warning("keeping %s, which is more recent than %s; delete it to copy that instead", copy_path, source)
            return
        back_up_file(copy_path.parent, copy_path.name, f"is replaced by {source}")
    if get_extension(copy_path) != get_extension(source):
        frames = results.read_frames(source)
        legend = replace(results.read_legend(source), names=frames[0].names)
        write_labels(copy_path, [frame.with_legend(legend) for frame in frames], frames[0])
    elif is_paired(source):  # a header names its data file
        write_image(copy_path, (volume := read_volume(source)).values[:, 0], volume)
    else:
        copy_output(source, copy_path)


def _is_new_atlas(row: Row, copy_path: Path, existing: Iterable[Row]) -> bool:
    """Return False if `row` was added before. Raise `InputError` if it conflicts with another atlas or file."""
    for other in existing:
        is_same_image = has_same_image(other, row)
        is_same_copy = other.labels is not None and other.labels.resolve() == copy_path.resolve()
        if is_same_image and is_same_copy:
            return False
        if is_same_image or is_same_copy or other.id.casefold() == row.id.casefold():
            raise InputError(f"{other.location}: has the image or the id of {row.id}; add it to another manifest")
    if copy_path.exists():
        raise InputError(f"{copy_path} exists, but is not listed in the manifest; move it, or give another manifest")
    return True


def _append_rows(path: Path, text: str, rows: list[Row]) -> str:
    """Return the manifest `text` followed by `rows`, in its own columns and delimiter."""
    records = [{"id": row.id, **get_path_cells(row), "labels": row.labels, **row.get_metadata()} for row in rows]
    required = list(dict.fromkeys(column for record in records for column in record))
    delimiter, _, columns = find_header(path, text, ["image", "labels", *required]) if text else (",", 0, required)
    if missing := [column for column in required if column not in (*columns, *_OPTIONAL_COLUMNS)]:
        raise InputError(f"{path}: needs the columns {', '.join(missing)} for these cases; or give a new file name")
    newline = "\n" if text and "\r\n" not in text else "\r\n"
    writer = csv.writer(lines := io.StringIO(), delimiter=delimiter, lineterminator=newline)
    writer.writerows([columns] * (not text))
    writer.writerows([escape_formula(record.get(column)) for column in columns] for record in records)
    return text + newline * (not text.endswith("\n") and bool(text)) + lines.getvalue()
