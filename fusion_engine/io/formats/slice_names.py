"""Arrange the files of a directory along time, channel and z, by the numbers in their names."""

import re
from collections import Counter
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from fusion_engine.io.registry import strip_extension
from fusion_engine.runtime.errors import InputError

_AXES_BY_WORD = {
    **dict.fromkeys(["z", "zs", "sl", "slice", "plane", "section"], "Z"),
    **dict.fromkeys(["t", "tp", "time", "timepoint", "frame"], "T"),
    **dict.fromkeys(["c", "ch", "chan", "channel", "w"], "C"),
}
_ELEMENT_NAMES = {"Z": "slice", "T": "time point", "C": "channel"}
# The text before a number that counts separate images.
_FIELD_PATTERN = re.compile(
    r"(?<![A-Za-z])(?i:well[\W_]*[a-p]?|field|fld|fov|pos|position|site|tile|xy|series|scene|plate|replicate|patient"
    r"|subject|case)[\W_]*$"
)
_PLATE_ROW_PATTERN = re.compile(r"(?<![A-Za-z])[A-H]$")  # as in B03
_MAX_PLATE_COLUMN = 24


class SliceLayout(NamedTuple):
    files: np.ndarray  # (time, channel, z) paths
    axes: str  # those of T, C and Z that the files run along
    is_assumed: bool = False  # nothing but a plain number, as in img1 and img2, says that they are slices


class _NameNumber(NamedTuple):
    """A number that varies between the file names."""

    prefix: str  # the text between it and the previous number
    values: list[int]  # one per file

    @property
    def word(self) -> str:
        """The word that precedes the number, in lower case."""
        return match[1].lower() if (match := re.search(r"([A-Za-z]+)[\W_]*$", self.prefix)) else ""

    @property
    def is_named(self) -> bool:
        """Whether the name says which axis the number counts. A name of just s and a number is a slice."""
        return self.word in _AXES_BY_WORD or self.prefix.lower() == "s"


def arrange_files(directory: Path, files: list[Path], axis_override: str | None = None) -> SliceLayout:
    """Arrange `files`, and reject any that are not one complete stack.

    `axis_override`, "Z" or "T", is the axis of a single varying number, or of one with no known word before it.
    """
    numbers = _assign_axes(directory, _find_numbers(directory, files), axis_override)
    for axis, number in numbers.items():
        if axis != "C":  # channels need not be consecutive
            _check_gaps(directory, number, _ELEMENT_NAMES[axis])
    columns = [numbers[axis].values if axis in numbers else [0] * len(files) for axis in "TCZ"]
    files_by_key: dict[tuple[int, ...], Path] = {}
    for key, file in zip(zip(*columns), files):
        if (other := files_by_key.setdefault(key, file)) != file:
            raise InputError(f"{directory}: {other.name} and {file.name} have the same number; keep one of them")
    ranges = [sorted(set(column)) for column in columns]
    if missing_key := next((key for key in product(*ranges) if key not in files_by_key), None):
        parts = [f"{_ELEMENT_NAMES[axis]} {value}" for axis, value in zip("TCZ", missing_key) if axis in numbers]
        raise InputError(f"{directory}: a slice is missing: no file has {' and '.join(parts)}; restore that file")
    paths = np.array([files_by_key[key] for key in product(*ranges)], object)
    is_assumed = not axis_override and "Z" in numbers and not numbers["Z"].is_named
    return SliceLayout(paths.reshape([*map(len, ranges)]), "".join(numbers) or axis_override or "Z", is_assumed)


def reject_directory(directory: Path, cause: str) -> NoReturn:
    """Raise `InputError` for a directory that is not one stack, and say how to get one result per file."""
    raise InputError(
        f"{directory}: {cause}, so it is not read as one stack. For one result per file, list the files with "
        f"`fusion-engine manifest --images {directory} --out images.csv`. For a stack, keep only its files, "
        "named like img_z000.tif or img_t00_z000_ch0.tif"
    )


def _find_numbers(directory: Path, files: list[Path]) -> list[_NameNumber]:
    """Return the numbers that vary between the names of `files`, which must be equal otherwise."""
    tokens = [re.split(r"(\d+)", strip_extension(file), flags=re.ASCII) for file in files]
    patterns = Counter("#".join(name_tokens[::2]).lower() for name_tokens in tokens)
    if len(patterns) > 1:
        names = " and ".join(pattern for pattern, _ in patterns.most_common(3))
        reject_directory(directory, f"mixes files named {names}, which may be separate images or channels")
    columns = zip(*(map(int, name_tokens[1::2]) for name_tokens in tokens))
    return [
        _NameNumber(prefix, list(column)) for prefix, column in zip(tokens[0][::2], columns) if len(set(column)) > 1
    ]


def _assign_axes(directory: Path, numbers: list[_NameNumber], axis_override: str | None) -> dict[str, _NameNumber]:
    """Map axis letters to `numbers`, and reject those that count separate images or are not understood."""
    named: dict[str, _NameNumber] = {}
    for number in numbers:
        axis = _AXES_BY_WORD.get(number.word, axis_override)
        is_well = _PLATE_ROW_PATTERN.search(number.prefix) and max(number.values) <= _MAX_PLATE_COLUMN
        is_ambiguous = len(numbers) == 1 and number.word in ("c", "w")  # a channel, a well or a cell
        if _FIELD_PATTERN.search(number.prefix) or (is_well and axis != "C") or is_ambiguous:
            reject_directory(directory, f"the number after {number.prefix!r} counts separate images, such as wells")
        if len(numbers) == 1 and axis != "C":  # programs also export the slices of a stack as "frames"
            axis = axis_override or ("T" if axis == "T" and number.word != "frame" else "Z")
        if axis is None or axis in named:
            cause = f"its names vary in {len(numbers)} numbers, and the one after {number.prefix!r} is not understood"
            reject_directory(directory, cause)
        named[axis] = number
    return named


def _check_gaps(directory: Path, number: _NameNumber, element_name: str) -> None:
    """Reject numbers with unequal steps."""
    pairs = list(pairwise(sorted(set(number.values))))
    step = min(upper - lower for lower, upper in pairs)
    for lower, upper in pairs:
        if upper - lower > step:
            cause = f"a {element_name} is missing: the numbers jump from {lower} to {upper}"
            reject_directory(directory, cause)
