"""Read label names and colours from the tables of other programs, and write colour tables for viewers."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusion_engine.core.label_legend import Color, LabelLegend
from fusion_engine.core.limits import MAX_LABEL_VALUE
from fusion_engine.io.atomic import write_atomically
from fusion_engine.io.names import AnyPath
from fusion_engine.io.reading import find_label_object, read_volume
from fusion_engine.io.registry import is_image
from fusion_engine.io.tables import (
    find_header,
    iter_rows,
    make_columns_error,
    parse_number,
    read_records,
    read_text,
    write_table,
)
from fusion_engine.io.validation import check_exists, raise_input_errors
from fusion_engine.runtime.errors import InputError

COLOR_TABLE_NAMES = ("label_colors.txt", "label_colors.ctbl")  # beside results, for ITK-SNAP and for 3D Slicer

# Column names in order of preference. "label" is the value in "label,name" and the name in "index,label".
_VALUE_COLUMNS = ("label_value", "value", "label_id", "label_index", "label_number", "label", "index", "idx", "id")
_NAME_COLUMNS = ("name", "label_name", "structure_name", "structure", "region", "organ", "class", "description")
_COLOR_COLUMNS = ("color", "colour", "hex", "rgb")
_COMPONENT_COLUMNS = (("r", "g", "b"), ("red", "green", "blue"), ("color_r", "color_g", "color_b"))
_COLUMNS = (*_VALUE_COLUMNS, *_NAME_COLUMNS, *_COLOR_COLUMNS, *(name for rgb in _COMPONENT_COLUMNS for name in rgb))
_MISSING_CELLS = ("", "n/a", "na")  # BIDS and R

_ITK_SNAP_LINE = re.compile(r'(?P<value>\S+)\s+(?P<color>(?:\d+\s+){3})[\d.,]+\s+[01]\s+[01]\s+"(?P<name>.*)"')
_COLOR_TABLE_LINE = re.compile(r"(?P<value>\S+)\s+(?P<name>.+?)(?P<color>(?:\s+\d+){3})\s+\d+(?:\s*#.*)?")
_NAME_LINE = re.compile(r"(?P<value>[^\s:=]+)[\s:=]+(?P<name>.*[^\W\d].*)(?P<color>)")
_SPACING = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")  # with control characters, which a terminal would interpret
_SLICER_TITLE = "# Color table file"
_ITK_SNAP_QUOTE = "\N{FULLWIDTH QUOTATION MARK}"  # stands for " in a name, since the format has no escapes


class _Entry(NamedTuple):
    """The text of one label."""

    location: str
    value: str
    name: str
    color: str = ""


def read_legend(path: AnyPath) -> LabelLegend:
    """Read a table of label names and colours, a `dataset.json`, or the segments of a label file.

    The tables are CSV and TSV (including BIDS and 3D Slicer's), ITK-SNAP label descriptions, and 3D Slicer and
    FreeSurfer colour tables. They are told apart by content.
    """
    path = Path(path)
    check_exists(path)
    if is_image(path) and (label_object := find_label_object(path)):
        legend = label_object.read_legend()
    elif is_image(path):
        header = read_volume(path).header
        legend = LabelLegend(dict(header.segment_names), dict(header.segment_colors))
    elif path.suffix.lower() == ".json":
        legend = parse_dataset_legend(path, read_json(path))
    else:
        legend = _build_legend(_parse_entries(path, read_text(path)))
    if not legend:
        raise InputError(
            f"{path}: names no labels; expected a CSV table with label and name columns, an ITK-SNAP label "
            "description file, a 3D Slicer or FreeSurfer colour table, or a label file with named segments"
        )
    return legend


def write_color_table(path: AnyPath, legend: LabelLegend, values: Iterable[int] = ()) -> None:
    """Write the labels of `legend`, and any further label `values`, with default names and colours where needed.

    A .ctbl file is for 3D Slicer, a .csv file is a plain table, and any other is for ITK-SNAP.
    """
    path = Path(path)
    values = sorted({*legend.values, *map(int, values)} - {0})
    if path.suffix.lower() == ".csv":
        rows = [
            {"label": value, "name": legend.names.get(value), "color": legend.get_hex_color(value)} for value in values
        ]
        write_table(path, rows)
        return
    entries = [(value, legend.get_name(value).split(), *legend.get_color(value)) for value in values]
    if path.suffix.lower() == ".ctbl":
        lines = [_SLICER_TITLE, "0 Background 0 0 0 0"]
        lines += [f"{value} {'_'.join(words)} {red} {green} {blue} 255" for value, words, red, green, blue in entries]
    else:
        lines = ["# ITK-SnAP Label Description File", "# IDX R G B A VIS MSH LABEL", '0 0 0 0 0 0 0 "Clear Label"']
        for value, words, red, green, blue in entries:
            name = " ".join(words).replace('"', _ITK_SNAP_QUOTE)
            lines.append(f'{value} {red} {green} {blue} 1 1 1 "{name}"')
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes("".join(f"{line}\n" for line in lines).encode(errors="replace"))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object, got a {type(content).__name__}")
    return content


def parse_dataset_legend(path: Path, dataset: Mapping[str, Any]) -> LabelLegend:
    """Return the `labels` of a `dataset.json`: names by value (Decathlon, nnU-Net 1) or values by name (nnU-Net 2)."""
    labels = dataset.get("labels")
    entries = []
    for key, item in labels.items() if isinstance(labels, dict) else ():
        if isinstance(item, list):
            if len(item) != 1:  # an nnU-Net region, which is a union of labels
                continue
            item = item[0]
        value, name = (key, item) if isinstance(item, str) and key.strip().isdecimal() else (item, key)
        entries.append(_Entry(f"{path}, label {key!r}", str(value), name.strip()))
    return _build_legend(entries)


def _parse_entries(path: Path, text: str) -> Iterable[_Entry]:
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line.strip(",;|") and not line.startswith("#")]
    _, header_line, header = find_header(path, text, _COLUMNS)
    known_columns = {re.sub(r"[\s.-]", "_", name) for name in header}.intersection(_COLUMNS)
    is_comment = header_line not in dict(lines)  # as is FreeSurfer's "#No.  Label Name:  R G B A"
    if known_columns and len(header) > 1 and (not is_comment or known_columns.intersection(_VALUE_COLUMNS)):
        return _parse_table(path, text)
    first_index = next((index for index, (_, line) in enumerate(lines) if re.match(r'"?\d+\b', line)), len(lines))
    lines = lines[first_index:]  # without titles
    for pattern in (_ITK_SNAP_LINE, _COLOR_TABLE_LINE):
        if any(pattern.fullmatch(line) for _, line in lines):
            is_slicer = path.suffix.lower() == ".ctbl" or text.startswith(_SLICER_TITLE)
            return _parse_lines(path, lines, pattern, is_slicer and pattern is _COLOR_TABLE_LINE)
    if lines and (match := re.match(r'"?\d+"?\s*([,;|\t])', lines[0][1])):
        return _parse_headerless_table(path, text, match[1], dict(lines))
    return _parse_lines(path, lines, _NAME_LINE)


def _parse_table(path: Path, text: str) -> Iterator[_Entry]:
    columns, records = read_records(path, text, _COLUMNS)
    value_columns = [name for name in _VALUE_COLUMNS if name in columns]
    text_columns = [name for name in value_columns if not any(_is_number(row.cells[name]) for row in records)]
    value_column = next((name for name in value_columns if name not in text_columns), None)
    name_column = next((name for name in (*_NAME_COLUMNS, *text_columns) if name in columns), None)
    color_columns = next(
        (names for names in (*_COMPONENT_COLUMNS, *zip(_COLOR_COLUMNS)) if set(names) <= set(columns)), ()
    )
    if records and (value_column is None or not (name_column or color_columns)):
        raise make_columns_error(path, "a column named label, with numbers, and one named name", columns)
    for line, cells in records:
        color = " ".join(cells[name] for name in color_columns if cells[name].lower() not in _MISSING_CELLS)
        name = cells[name_column] if name_column else ""
        yield _Entry(f"{path}, line {line}", cells[value_column or ""], "" if name == "n/a" else name, color)


def _parse_headerless_table(path: Path, text: str, delimiter: str, lines: Mapping[int, str]) -> Iterator[_Entry]:
    for line, (value, *cells) in iter_rows(path, text, delimiter):
        if line in lines:
            name, *components = [cell.strip() for cell in cells] or [""]
            yield _Entry(f"{path}, line {line}", value.strip(), name, " ".join(components[:3]).strip())


def _parse_lines(
    path: Path, lines: Sequence[tuple[int, str]], pattern: re.Pattern[str], has_underscores: bool = False
) -> Iterator[_Entry]:
    """Parse `lines` by `pattern`. If `has_underscores`, those in a name stand for spaces, as in 3D Slicer."""
    for number, line in lines:
        if not (match := pattern.fullmatch(line)):
            raise InputError(f"{path}, line {number}: expected a label as on the other lines, got {line[:80]!r}")
        name = match["name"].replace("_", " ") if has_underscores else match["name"]
        name = name.replace(_ITK_SNAP_QUOTE, '"') if pattern is _ITK_SNAP_LINE else name
        yield _Entry(f"{path}, line {number}", match["value"], name.strip(), match["color"].strip())


def _build_legend(entries: Iterable[_Entry]) -> LabelLegend:
    names: dict[int, str] = {}
    colors: dict[int, Color] = {}
    errors = []
    for entry in entries:
        number = parse_number(entry.value)
        if not (0 <= number <= MAX_LABEL_VALUE and number.is_integer()):
            errors.append(f"{entry.location}: the label value {entry.value!r} is not a non-negative integer")
        elif value := int(number):
            name = _SPACING.sub(" ", entry.name).strip()
            if name and name != LabelLegend().get_name(value) and names.setdefault(value, name) != name:
                errors.append(f"{entry.location}: label {value} is named both {names[value]!r} and {name!r}")
            if color := _parse_color(entry.color):
                colors.setdefault(value, color)
            elif entry.color:
                errors.append(
                    f"{entry.location}: the colour {entry.color!r} is invalid; expected #rrggbb, a CSS colour name, "
                    "or red, green and blue from 0 to 255"
                )
    raise_input_errors(errors)
    return LabelLegend(dict(sorted(names.items())), dict(sorted(colors.items())))


def _parse_color(text: str) -> Color | None:
    """Parse three components from 0 to 255 (or decimal fractions up to 1), or a CSS colour. Return None otherwise."""
    from PIL.ImageColor import getrgb

    words = text.strip("()[] ").split()
    words = [word.rstrip(",;") for word in words] if len(words) > 1 else re.split("[,;]", "".join(words))
    if len(words) == 3 and all(map(_is_number, words)):
        components = list(map(parse_number, words))
        scale = 255 if max(components) <= 1 and any(re.search("[.,]", word) for word in words) else 1
        red, green, blue = (round(scale * component) for component in components)
    else:
        try:
            red, green, blue = getrgb(f"#{text}" if re.fullmatch(r"[0-9a-fA-F]{6}", text) else text)[:3]
        except ValueError:
            return None
    return (red, green, blue) if all(0 <= component <= 255 for component in (red, green, blue)) else None


def _is_number(text: str) -> bool:
    return abs(parse_number(text)) < math.inf
