"""A three-way merge of summary.csv: the rows as last generated, the user's file, and the rows generated now."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusion_engine.io.tables import find_header, iter_rows, parse_number, read_text, unescape_formula

type Cells = dict[str, str]

_HEADER_COLUMNS = ("id", "status", "message", "image", "run")
# Spreadsheets save 9 or more significant digits in the general format, and 6 in scientific notation.
_GENERAL_TOLERANCE, _SCIENTIFIC_TOLERANCE = 1e-8, 1e-5

# The keys that identify a row, from the most reliable. Spreadsheets turn ids into numbers and dates, but not paths.
_ROW_KEYS: tuple[Callable[[Cells], object], ...] = (
    lambda row: (row.get("id"), row.get("image")),
    lambda row: row.get("labels"),
    lambda row: row.get("image") and (row["image"], row.get("frame", "")),
    lambda row: row.get("id"),
    lambda row: None if math.isnan(number := parse_number(row.get("id"))) else str(number),
)


@dataclass
class Baseline:
    """The generated content of a summary, without the user's edits. Rows are keyed by id."""

    rows: dict[str, Cells] = field(default_factory=dict)
    result_hashes: dict[str, str] = field(default_factory=dict)  # an edit of a cell applies to one result only
    deleted_ids: list[str] = field(default_factory=list)  # the rows that the user removed


@dataclass
class UserTable:
    """A summary as the user saved it. Generated columns have their original names, and others the user's."""

    columns: list[str] = field(default_factory=list)
    rows: list[Cells] = field(default_factory=list)
    has_other_text: bool = False  # lines above the header, or a file without one


def list_columns(rows: Iterable[Cells]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def read_user_table(path: Path, generated_columns: Iterable[str]) -> UserTable:
    """Read the summary `path`, with any delimiter. A missing or empty file gives an empty table."""
    if not path.exists() or not path.stat().st_size:
        return UserTable()
    text = read_text(path)
    delimiter, header_line, normalized_names = find_header(path, text, _HEADER_COLUMNS)
    if "id" not in normalized_names:
        return UserTable(has_other_text=bool(text.strip()))
    lines = {line: [unescape_formula(cell.strip()) for cell in row] for line, row in iter_rows(path, text, delimiter)}
    header = lines.pop(header_line)
    rows = [cells for line, cells in lines.items() if line > header_line and any(cells)]
    original_names = {name.lower(): name for name in (*_HEADER_COLUMNS, *generated_columns)}
    indices: dict[str, int] = {}
    for index in range(max(map(len, [header, *rows]))):
        name = original_names.get(normalized_names[index], header[index]) if index < len(header) else ""
        if name or any(cell for cells in rows for cell in cells[index : index + 1]):
            indices[name if name and name not in indices else f"{name or 'column'}_{index + 1}"] = index
    records = [{name: "".join(cells[index : index + 1]) for name, index in indices.items()} for cells in rows]
    return UserTable(list(indices), records, any(any(cells) for line, cells in lines.items() if line < header_line))


def match_rows(user_rows: list[Cells], known_rows: Mapping[str, Cells]) -> dict[str, int]:
    """Return the index in `user_rows` of each of `known_rows` that is among them, by id."""
    indices: dict[str, int] = {}
    for get_key in _ROW_KEYS:
        candidates = defaultdict(list)
        for row_id, row in known_rows.items():
            if row_id not in indices and (key := get_key(row)):
                candidates[key].append(row_id)
        for index in sorted(set(range(len(user_rows))) - set(indices.values())):
            if len(ids := candidates.get(get_key(user_rows[index]), [])) == 1:
                indices.setdefault(ids[0], index)
    return indices


def is_equivalent(saved: str, original: str) -> bool:
    """Return whether a spreadsheet may have saved the cell `original` as `saved`, without an edit."""
    if saved.split() == original.split() or saved.lower() == original.lower() in ("true", "false"):
        return True
    tolerance = _SCIENTIFIC_TOLERANCE if "e" in saved.lower() else _GENERAL_TOLERANCE
    return math.isclose(parse_number(saved), parse_number(original), rel_tol=tolerance)


def merge_summary(baseline: Baseline, user: UserTable, current: Baseline) -> tuple[list[Cells], list[str]]:
    """Apply the user's edits of `baseline` to `current`, which gains the rows that only those edits keep.

    Return the rows to write, and the ids whose edited cells were dropped because the result has been replaced.
    """
    indices = match_rows(user.rows, current.rows | baseline.rows)
    rows: dict[str | int, Cells] = {}  # by id; by index for the user's own rows
    conflicts = []
    for row_id, index in indices.items():
        previous = baseline.rows.get(row_id, {})
        if row_id not in current.rows:
            if not _find_edits(user.rows[index], previous, {}):
                continue
            current.rows[row_id] = previous if previous["status"] == "failed" else _mark_outputs_deleted(previous)
        row = current.rows[row_id]
        edits = _find_edits(user.rows[index], previous, row)
        is_replaced = baseline.result_hashes.get(row_id) != current.result_hashes.get(row_id)
        is_replaced |= bool(previous.get("edited")) and not row.get("edited")  # a corrected result was overwritten
        # A file that was open during a run, and saved after it, holds the cells of the previous result.
        is_outcome_outdated = "status" in edits and "seconds" in edits and bool(edits["seconds"]) != ("seconds" in row)
        if is_replaced or "run" in edits or is_outcome_outdated:
            if any(cell for column, cell in edits.items() if column in row or column in previous):
                conflicts.append(row_id)
            edits = {column: cell for column, cell in edits.items() if column not in row and column not in previous}
        rows[row_id] = row | edits
    current.deleted_ids = [
        row_id
        for row_id in (baseline.deleted_ids if user.rows else ())
        if row_id not in indices and baseline.result_hashes.get(row_id) == current.result_hashes.get(row_id)
    ]
    excluded_ids = set(current.deleted_ids)
    rows |= {row_id: row for row_id, row in current.rows.items() if row_id not in rows and row_id not in excluded_ids}
    ids_by_index = {index: row_id for row_id, index in indices.items()}
    rows |= {index: row for index, row in enumerate(user.rows) if index not in ids_by_index}

    user_order = [ids_by_index.get(index, index) for index in range(len(user.rows))]
    order = _merge_order(user_order, [row_id for row_id in baseline.rows if row_id in indices], list(current.rows))
    previous_columns = list_columns(baseline.rows.values())
    columns = _merge_order(user.columns, previous_columns, list_columns(current.rows.values()))
    columns += [column for column in user.columns if column not in columns and _has_values(rows.values(), column)]
    return [{column: rows[key].get(column, "") for column in columns} for key in order if key in rows], conflicts


def _find_edits(user_row: Cells, previous: Cells, current: Cells) -> Cells:
    """Return the cells that differ from both generated rows. The id is not editable: it names the outputs."""
    return {
        column: cell
        for column, cell in user_row.items()
        if column != "id"
        and not is_equivalent(cell, previous.get(column, ""))
        and not (column in current and is_equivalent(cell, current[column]))
    }


def _mark_outputs_deleted(row: Cells) -> Cells:
    cells = {column: row[column] for column in _HEADER_COLUMNS}
    return cells | {"status": "failed", "message": "its outputs were deleted"}


def _merge_order(user: list[Any], previous: list[str], current: list[str]) -> list[Any]:
    """Return `current` if the user kept the `previous` order, and otherwise the user's, followed by the new keys."""
    return current if user == previous else list(dict.fromkeys([*user, *current]))


def _has_values(rows: Iterable[Cells], column: str) -> bool:
    return any(row.get(column) for row in rows)
