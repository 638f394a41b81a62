"""Find files in a directory, or by a pattern such as `patient{subject}/{phase}_*.nii.gz`."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fusion_engine.io.registry import get_extension, get_format_name, is_hidden, is_zarr_store, strip_extension
from fusion_engine.runtime.errors import InputError

_TOKEN = re.compile(r"(\{[A-Za-z_]\w*\}|\*\*/|\*+|\?+)", re.ASCII)
_LANDMARK_EXTENSIONS = (".mrk.json", ".fcsv", ".csv")


class FileMatch(NamedTuple):
    """A file, with the parts of its path that the pattern captured."""

    path: Path
    fields: dict[str, str]  # the text matched by each {name}
    wildcards: tuple[str, ...]  # the text matched by each * or run of ?

    @property
    def name(self) -> str:
        return _strip_extension(self.path.name)


def find_files(pattern: str, landmarks: bool = False) -> list[FileMatch]:
    """Find the images or, if `landmarks`, the landmark files for `pattern`. An image may be a directory of slices."""
    select_paths = _select_landmarks if landmarks else select_images
    path = Path(os.path.abspath(os.path.expanduser(pattern)))
    if path.is_dir() and not is_zarr_store(path):
        entries = select_paths(path.iterdir())
        files = [entry for entry in entries if entry.is_file() or is_zarr_store(entry)]
        is_one_series = {get_format_name(file) for file in files} == {"dicom"}
        matches = [FileMatch(entry, {}, ()) for entry in ([path] if is_one_series else files or entries)]
    elif path.exists():
        matches = [FileMatch(path, {}, ())]
    else:
        matched = _match_pattern(os.path.expanduser(pattern).replace(os.sep, "/").rstrip("/"))
        matches = [matched[entry] for entry in select_paths(matched)]
    if not matches:
        raise InputError(f"{pattern}: no {'landmark files' if landmarks else 'images'} found")
    return matches


def select_images(paths: Iterable[Path]) -> list[Path]:
    """Select image files and directories, except hidden ones and the data files of Analyze pairs."""
    return [
        path
        for path in _select_visible(paths)
        if (get_format_name(path) or path.is_dir()) and not _has_analyze_header(path)
    ]


def _strip_extension(name: str) -> str:
    lengths = [len(suffix) for suffix in _LANDMARK_EXTENSIONS if name.lower().endswith(suffix)]
    return name[: -lengths[0]] if lengths else strip_extension(Path(name))


def _select_landmarks(paths: Iterable[Path]) -> list[Path]:
    return [path for path in _select_visible(paths) if path.name.lower().endswith(_LANDMARK_EXTENSIONS)]


def _select_visible(paths: Iterable[Path]) -> list[Path]:
    return sorted(path for path in paths if not is_hidden(path.name))


def _has_analyze_header(path: Path) -> bool:
    suffix = get_extension(path)
    header = strip_extension(path) + suffix.replace("img", "hdr").replace("IMG", "HDR")
    return header != path.name and path.with_name(header).exists()


def _match_pattern(pattern: str) -> dict[Path, FileMatch]:
    """Translate `pattern` into a glob that lists candidates, and a regular expression that captures their fields."""
    pattern = re.sub(r"(?<=\})\.\*$", "", pattern)  # a trailing field matches any extension
    glob_pattern, regex, field_names = "", "", set()
    for index, part in enumerate(_TOKEN.split(re.sub("(?<=.)/+", "/", pattern))):
        name = part[1:-1]
        if index % 2 == 0:  # literal text between tokens
            glob_pattern, regex = glob_pattern + glob.escape(part), regex + re.escape(part)
        elif part == "**/":
            glob_pattern, regex = glob_pattern + part, regex + "(?:(.*)/)?"
        elif part[0] == "?":
            glob_pattern, regex = glob_pattern + part, regex + f"([^/]{{{len(part)}}})"
        elif part[0] == "*":
            glob_pattern, regex = glob_pattern.rstrip("*") + "*", regex + "([^/]*)"
        else:
            glob_pattern = glob_pattern.rstrip("*") + "*"
            regex += f"(?P={name})" if name in field_names else f"(?P<{name}>[^/]+)"
            field_names.add(name)
    expression, matches = re.compile(regex), {}
    for text in glob.glob(glob_pattern, recursive=True):
        if regex_match := expression.fullmatch(text.replace(os.sep, "/")):
            named_groups = set(expression.groupindex.values())
            parts = [part for number, part in enumerate(regex_match.groups(""), 1) if number not in named_groups]
            path = Path(os.path.abspath(text))
            fields = {name: _strip_extension(part) for name, part in regex_match.groupdict().items()}
            matches[path] = FileMatch(path, fields, tuple(map(_strip_extension, parts)))
    return matches
