"""The dimensions of a microscopy file: which of its images to read, and what each axis of that image means."""

import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from fusion_engine.runtime.errors import InputError, UsageError
from fusion_engine.runtime.log import log_once

_MAX_LISTED_POSITIONS = 12


def select_position(path: Path, names: Sequence[str], series: str | None) -> int:
    """Return the index of the only image, or of the one whose number (from 1) or name matches `series`."""
    if not names:
        raise InputError(f"{path}: contains no image")
    indices = list(range(len(names)))
    if series and len(names) > 1:
        key = series.strip("/").casefold()
        indices = (
            [index for index in indices if key.removesuffix(".0") == str(index + 1)]
            or [index for index in indices if key == names[index].casefold()]
            or [index for index in indices if fnmatchcase(names[index].casefold(), key)]
        )
    if len(indices) == 1:
        return indices[0]
    lines = [f"\n  {number} {name}".rstrip() for number, name in enumerate(names, 1)]
    cause = f"series {series!r} is not one of its" if series else "contains"
    raise InputError(
        f"{path}: {cause} {len(names)} images (positions); give each its own manifest row, with an `id` and its "
        f"number or name in the `series` column:{''.join(lines[:_MAX_LISTED_POSITIONS])}"
        + ("\n  …" if len(lines) > _MAX_LISTED_POSITIONS else "")
    )


def resolve_axes(path: Path, shape: tuple[int, ...], named_axes: str, axes_override: str | None) -> str:
    """Return one of T, C, Z, Y and X for each dimension, or "-" for an unused dimension of size 1."""
    used_indices = [index for index, size in enumerate(shape) if size > 1 or named_axes[index] in "YX"]
    letters = "".join(named_axes[index] for index in used_indices).replace("S", "C")
    unnamed = [letter for letter in letters if letter not in "TCZYX"]
    if axes_override:
        letters = axes_override.upper().replace("S", "C")
        if not {"Y", "X"} <= set(letters) <= set("TCZYX") or len(set(letters)) < len(letters):
            raise UsageError(f"axes {axes_override!r} must be Y, X and any of T, Z and C, once each")
    elif len(unnamed) == 1 and "Z" not in letters:
        letters = letters.replace(unnamed[0], "Z")
        notice = "its pages have no axis name and are read as Z; --axes overrides that"
        log_once(path, notice, logging.INFO)
    if len(letters) != len(used_indices) or len(set(letters) & set("TCZYX")) < len(letters):
        sizes = tuple(shape[index] for index in used_indices)
        raise InputError(
            f"{path}: its shape {sizes} does not fit the axes {letters}; name each dimension with --axes, such as ZCYX"
        )
    return "".join(dict(zip(used_indices, letters)).get(index, "-") for index in range(len(shape)))
