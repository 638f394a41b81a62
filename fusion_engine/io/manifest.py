"""Manifests: tables with one row per image."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from fusion_engine.io.names import AnyPath, escape_file_name, resolve_dicomdir
from fusion_engine.io.registry import is_image, list_source_files, strip_extension
from fusion_engine.io.tables import LIST_SEPARATOR, Record, make_columns_error, parse_number, read_records, read_text
from fusion_engine.io.validation import check_exists, list_file_errors, raise_input_errors
from fusion_engine.runtime.errors import InputError

_FRAME_COLUMNS = ("frame", "ed_frame", "es_frame")
_ANNOTATED_COLUMN = "annotated_labels"
_COLUMNS = (
    "id",
    "image",
    "labels",
    "subject",
    "phase",
    "landmarks",
    "mask",
    "series",
    "label_table",
    *_FRAME_COLUMNS,
    _ANNOTATED_COLUMN,
)
_MISSING_VALUES = ("na", "n/a", "#n/a", "nan", "none", "null", "-")  # as R, pandas and people write it
_LABEL_VALUE = re.compile(r"(\d{1,16})(\.0+)?", re.ASCII)  # pandas writes 1.0 in a column with empty cells
_MODALITY_PREFIX = "image_"
_MAX_NAME_BYTES = 200  # file systems allow 255, and outputs add a suffix


@dataclass(frozen=True)
class Row:
    """One manifest row: an image, its annotation files and its metadata."""

    id: str
    image: Path
    labels: Path | None = None
    subject: str | None = None
    phase: str | None = None  # upper case
    landmarks: Path | None = None
    mask: Path | None = None
    modalities: dict[str, Path] = field(default_factory=dict)  # sorted by name
    series: str | None = None
    location: str = ""  # the manifest and line, for messages; empty for a single image
    frame: int | None = None  # of a 4D image, counting from 1
    annotated_values: tuple[int, ...] | None = None  # the numbers in `annotated_labels`; None if that is empty
    annotated_names: tuple[str, ...] = ()  # the segment names in `annotated_labels`
    ed_frame: int | None = None  # of a cine, counting from 1
    es_frame: int | None = None
    index: int = field(default=0, compare=False)  # in the manifest, whose first row decides the label values
    label_table: Path | None = None  # names and colours for `labels`

    @property
    def stem(self) -> str:
        """The id, escaped for use in file and directory names."""
        return escape_file_name(self.id)

    @property
    def annotated_labels(self) -> tuple[int | str, ...]:
        """The values and names in the column of that name."""
        return *(self.annotated_values or ()), *self.annotated_names

    def get_labels_path(self) -> Path:
        """Return the path of the labels, or raise `InputError` if the row has none."""
        if self.labels is None:
            raise InputError(f"{self.image}: no labels are given for it")
        return self.labels

    def get_metadata(self) -> dict[str, str | int]:
        """Return the non-empty cells that are not paths. Their keys are output columns and part of resume hashes."""
        cells = {"subject": self.subject, "phase": self.phase, "series": self.series, "frame": self.frame}
        cells |= {"ed_frame": self.ed_frame, "es_frame": self.es_frame}
        cells[_ANNOTATED_COLUMN] = LIST_SEPARATOR.join(map(str, self.annotated_labels))
        return {key: value for key, value in cells.items() if value}

    def list_paths(self, labels: bool) -> list[Path]:
        """List the files and directories that the row names, including its labels if `labels`."""
        optional = *((self.labels, self.label_table) if labels else ()), self.landmarks, self.mask
        return [self.image, *self.modalities.values(), *filter(None, optional)]

    def list_files(self, labels: bool) -> list[Path]:
        """List every file that loading the row may read, including directory contents and data files."""
        return [file for path in self.list_paths(labels) for file in list_source_files(path)]


def read_manifest(path: AnyPath, data_root: AnyPath | None = None, labelled: bool = False) -> list[Row]:
    """Read a manifest, or a single image as a manifest of one row.

    Paths are relative to `data_root`, by default the manifest's directory. If `labelled`, every row needs labels
    and all of its files must exist.
    """
    path = resolve_dicomdir(Path(path))
    check_exists(path)
    if is_image(path):
        if labelled:
            raise InputError(
                f"{path}: is an image or a directory; give a manifest (a CSV file) with image and "
                "labels columns, which `fusion-engine manifest` can write"
            )
        return [Row(_get_default_id(path), path.absolute())]
    rows, errors = _read_rows(path, data_root, ("image", "labels") if labelled else ("image",))
    if labelled:
        for row in rows:
            errors += list_file_errors(row.list_paths(labels=True), row.location)
    raise_input_errors(errors)
    return rows


def read_label_manifest(path: AnyPath, data_root: AnyPath | None = None) -> list[Row]:
    """Read a single label map, or a manifest that needs only a labels column."""
    path = Path(path)
    check_exists(path)
    if is_image(path):
        return [Row(_get_default_id(path), path.absolute(), path.absolute())]
    rows, errors = _read_rows(path, data_root, ("labels",))
    for row in rows:
        errors += list_file_errors([row.labels] if row.labels else [], row.location)
    raise_input_errors(errors)
    return rows


def _read_rows(path: Path, data_root: AnyPath | None, required_columns: Sequence[str]) -> tuple[list[Row], list[str]]:
    """Parse a manifest into its rows and the error messages of the invalid ones."""
    columns, records = read_records(path, read_text(path), _COLUMNS, _ANNOTATED_COLUMN)
    if absent_columns := [column for column in required_columns if column not in columns]:
        expected = " and ".join(f"a column named {column}" for column in absent_columns)
        raise make_columns_error(path, expected, columns)
    if not records:
        raise InputError(f"{path}: lists no images")
    root = Path(path.parent if data_root is None else data_root).absolute()
    rows, errors = [], []
    first_lines: dict[str, int] = {}
    for index, record in enumerate(records):
        row = _parse_row(path, record, index, root, required_columns[0])
        rows.append(row)
        # On a case-insensitive file system, "A" and "a" would have the same outputs.
        first_line = first_lines.setdefault(row.id.casefold(), record.line)
        if first_line != record.line:
            hint = "" if record.cells.get("id") else "; name the rows in an id column"
            errors.append(f"{row.location}: the id is repeated from line {first_line}{hint}")
        if len(row.stem.encode()) > _MAX_NAME_BYTES:
            errors.append(f"{row.location}: the id is too long for a file name")
        errors += [
            f"{row.location}: {column} {cell!r} is not a positive integer"
            for column, cell in _get_filled_cells(record).items()
            if column in _FRAME_COLUMNS and not _parse_frame_number(cell)
        ]
        if any(not math.isnan(parse_number(name)) for name in row.annotated_names):
            errors.append(
                f"{row.location}: {_ANNOTATED_COLUMN} is {record.cells[_ANNOTATED_COLUMN]!r}; expected label values "
                f"or segment names separated by {LIST_SEPARATOR!r}"
            )
        if "labels" in required_columns and not row.labels:
            errors.append(f"{row.location}: the labels cell is empty")
    return rows, errors


def _parse_row(path: Path, record: Record, index: int, root: Path, main_column: str) -> Row:
    cells = _get_filled_cells(record)
    files = {
        column: _resolve_path(cell, root)
        for column, cell in sorted(cells.items())
        if column in ("image", "labels", "label_table", "landmarks", "mask") or column.startswith(_MODALITY_PREFIX)
    }
    image = files.get("image") or files.get(main_column)
    frame, ed_frame, es_frame = (_parse_frame_number(cells.get(column)) for column in _FRAME_COLUMNS)
    default_id = _get_default_id(image) if image else f"line{record.line}"
    row_id = cells.get("id") or (f"{default_id}_frame{frame}" if frame else default_id)
    annotated_values, annotated_names = parse_annotated_labels(cells.get(_ANNOTATED_COLUMN))
    return Row(
        id=row_id,
        image=image or root / "(the image cell is empty)",  # only this row fails, when it is loaded
        labels=files.get("labels"),
        subject=cells.get("subject"),
        phase=cells.get("phase", "").upper() or None,
        landmarks=files.get("landmarks"),
        mask=files.get("mask"),
        modalities={
            column.removeprefix(_MODALITY_PREFIX): file
            for column, file in files.items()
            if column.startswith(_MODALITY_PREFIX)
        },
        series=cells.get("series"),
        location=f"{path}, line {record.line} ({row_id})",
        frame=frame,
        annotated_values=annotated_values,
        annotated_names=annotated_names,
        ed_frame=ed_frame,
        es_frame=es_frame,
        index=index,
        label_table=files.get("label_table"),
    )


def _parse_frame_number(cell: str | None) -> int | None:
    number = parse_number(cell)
    return int(number) if number.is_integer() and number > 0 else None


def parse_annotated_labels(entry: object) -> tuple[tuple[int, ...] | None, tuple[str, ...]]:
    """Split a cell, a label or a list of labels into sorted values (None if `entry` is empty) and names."""
    if isinstance(entry, str):
        entry = entry.split(LIST_SEPARATOR)
    items = {str(item).strip() for item in (entry if isinstance(entry, Iterable) else [entry]) if item is not None}
    items.discard("")
    matches = {item: _LABEL_VALUE.fullmatch(item) for item in items}
    values = tuple(sorted({int(match[1]) for match in matches.values() if match}))
    return values if items else None, tuple(sorted(item for item, match in matches.items() if not match))


def _get_filled_cells(record: Record) -> dict[str, str]:
    """Return the cells that have a value. "NA" and the like are valid ids and subjects."""
    return {
        column: cell
        for column, cell in record.cells.items()
        if cell and (column in ("id", "subject") or cell.lower() not in _MISSING_VALUES)
    }


def _resolve_path(cell: str, root: Path) -> Path:
    cell = cell.strip('"')  # Windows' "Copy as path" adds quotes
    if PureWindowsPath(cell).drive.endswith(":") and not os.path.exists(root / cell):
        return Path(cell)
    return resolve_dicomdir(root / os.path.expanduser(cell.replace("\\", "/")))


def _get_default_id(image: Path) -> str:
    return strip_extension(Path(os.path.abspath(image))) or "image"
