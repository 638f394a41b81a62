"""Read the CSV tables that users and spreadsheets save, and write result tables."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fusion_engine.core.limits import MAX_ROWS, MAX_TEXT_BYTES
from fusion_engine.io.atomic import write_atomically
from fusion_engine.io.unsupported import check_text_file
from fusion_engine.io.validation import check_exists, raise_input_errors, wrap_read_errors
from fusion_engine.runtime.errors import InputError

LIST_SEPARATOR = ";"  # between the items of one cell
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 100  # titles and comments may precede the header
_MAX_LISTED_COLUMNS, _MAX_LISTED_LENGTH = 30, 40  # keep the message short if the file is not a table
_PADDING = re.compile(r"^[\s\ufeff\u200b]+|(?<![\s\ufeff\u200b])[\s\ufeff\u200b]+$")
_NONEMPTY_LINE = re.compile(r"[^\s,;|][^\r\n]*")
_WORD_BREAK = re.compile(r"[\s_.-]")  # "Annotated Labels" and R's "annotated.labels" are annotated_labels
_AXIS_UNIT = re.compile(r"(?<=^\w)[ _]?[(\[]?mm[)\]]?$")  # as in "x (mm)"
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
# Text that a spreadsheet would evaluate. Writing escapes it with a leading apostrophe, which reading removes.
_FORMULA = re.compile(r"(?!-[\d.]+(e[-+]?\d+)?\Z)'*(\s*[=+\-@]|[\t\r])")


class Record(NamedTuple):
    """One table row, with the number of the line on which it starts."""

    line: int
    cells: dict[str, str]  # by lower-case column name; every column is present


def write_table(path: Path | str, rows: Sequence[Mapping[str, object]]) -> None:
    """Write rows as CSV, with columns in order of first use. None and missing cells are left empty."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(escape_formula, columns))
    writer.writerows([escape_formula(row.get(column)) for column in columns] for row in rows)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.getvalue().encode(errors="replace"))


def read_text(path: Path | str) -> str:
    """Read a UTF-8 text file of at most `MAX_TEXT_BYTES`, without its byte order mark."""
    path = Path(path)
    check_exists(path)
    check_text_file(path)
    with wrap_read_errors(path), path.open("rb") as file:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path}: is over the limit of {MAX_TEXT_BYTES:,} bytes for text")
        content = file.read()
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f'{path}: is not UTF-8 text; save it as UTF-8 ("CSV UTF-8" in Excel)')
    return text


def read_records(
    path: Path, text: str, known_columns: Collection[str], list_column: str = ""
) -> tuple[list[str], list[Record]]:
    """Parse the columns and rows of a user's table. The header is the row with the most `known_columns`.

    If `list_column` is the last column, its items need no quotes even where `LIST_SEPARATOR` is the delimiter.
    """
    if next(islice(_NONEMPTY_LINE.finditer(text), MAX_ROWS + 1, None), None):
        raise InputError(f"{path}: has more rows than the limit of {MAX_ROWS:,}")
    delimiter, header_line, header = find_header(path, text, known_columns)
    spellings = {_WORD_BREAK.sub("", name): name for name in known_columns if "_" in name}
    columns = [spellings.get(_WORD_BREAK.sub("", name), name) for name in header]
    duplicates = [name for name, count in Counter(columns).items() if count > 1]
    if duplicates := [name for name in duplicates if name in known_columns or name.startswith("image_")]:
        raise InputError(f"{path}: has more than one column named {', '.join(duplicates)}")
    records, errors = [], []
    for line, row in iter_rows(path, text, delimiter):
        cells = [_PADDING.sub("", cell) for cell in row]
        if line <= header_line or not any(cells) or _normalize_columns(cells) == header:
            continue
        is_single_cell = len(columns) > 1 and not any(cells[1:])
        is_incomplete = len(cells) < len(columns) or len(columns) == 1
        if (is_single_cell and cells[0].startswith("#")) or (is_incomplete and cells[0].startswith("# ")):
            continue  # a comment; in a complete row, "# 12" is an id
        may_be_split = delimiter == LIST_SEPARATOR and bool(list_column) and list_column in columns
        if may_be_split and not any(columns[(start := columns.index(list_column)) + 1 :]):
            cells[start:] = [LIST_SEPARATOR.join(cells[start:])]
        if any(cells[len(columns) :]) or (may_be_split and len(cells) > len(columns)):
            errors.append(
                f"{path}, line {line}: has {len(cells)} fields, but the header has "
                f"{len(columns)}; put quotes around a value that contains {delimiter!r}"
            )
        cells += [""] * (len(columns) - len(cells))
        records.append(Record(line, dict(zip(columns, map(unescape_formula, cells)))))
    raise_input_errors(errors)
    return columns, records


def parse_number(cell: object) -> float:
    """Parse a number with a decimal point or comma. Return NaN for anything else."""
    text = str(cell).replace("\N{MINUS SIGN}", "-")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan


def make_columns_error(path: Path, expected: str, columns: Sequence[str]) -> InputError:
    actual = ", ".join(column[:_MAX_LISTED_LENGTH] for column in columns[:_MAX_LISTED_COLUMNS] if column) or "none"
    return InputError(f"{path}: needs {expected}; the columns found are: {actual}")


def find_header(path: Path, text: str, known_columns: Collection[str]) -> tuple[str, int, list[str]]:
    """Find the delimiter, header line and column names. `csv.Sniffer` is misled by titles and decimal commas."""
    candidates = [
        (delimiter, line, _normalize_columns(row))
        for delimiter in _DELIMITERS
        for line, row in islice(iter_rows(path, text, delimiter, strict=False), _HEADER_SEARCH_ROWS)
    ]

    def score_candidate(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        names = set(candidate[2]) - {""}
        return len(names.intersection(known_columns)), len(names)

    return max(candidates, key=score_candidate, default=(",", 0, []))


def _normalize_columns(row: Sequence[str]) -> list[str]:
    names = (_PADDING.sub("", cell).lstrip("# ").lower() for cell in row)
    return [_AXIS_UNIT.sub("", name) for name in names]


def iter_rows(path: Path, text: str, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Yield each non-empty row with the number of its first line. Unless `strict`, stop silently at an error."""
    sentinel = "\0"  # ends up inside the last field if a quote is not closed
    lines = io.StringIO(f"{text}\n{sentinel}", newline="")
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            if row and row[-1].endswith(sentinel):
                if row != [sentinel]:
                    raise csv.Error("a quote is never closed")
            elif any(row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"{path}, line {line}: {error}") from error


def escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str | Path) and _FORMULA.match(str(cell)) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell
