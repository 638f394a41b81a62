"""Match the segments of several label files by name."""

import logging
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fusion_engine.runtime.errors import InputError

_log = logging.getLogger(__name__)

_DEFAULT_NAME = re.compile(r"segment([ _]?\d+)*")  # 3D Slicer's numbering, which names no structure
_NUMBERING = re.compile(r"[\W\d_]+$")


class LabelTable(NamedTuple):
    """The labels of one file."""

    source: str  # identifies the file in messages
    values: Collection[int]  # those that occur in it
    names: Mapping[int, str]  # by value; an empty segment has a name too


class NameMatch(NamedTuple):
    """One numbering for the labels of several files."""

    names: dict[int, str]  # by common value
    mappings: list[dict[int, int]]  # per file, the common value of each matched segment; other values do not change

    def find_value(self, name: str) -> int | None:
        """Return the common value of the segment `name`, in any letter case."""
        return next((value for value, other in self.names.items() if to_name_key(other) == to_name_key(name)), None)


def match_label_names(tables: Sequence[LabelTable]) -> NameMatch:
    """Give equal names one value: that of the first table with the name, or an unused one if that is taken.

    Unnamed labels keep their values. Raise `InputError` if the named files disagree on what such a value means.
    """
    if not any(table.names for table in tables):
        return NameMatch({}, [{} for _ in tables])
    tables = _drop_unmatched_default_names(tables)
    unused_value = 1 + max(max([0, *table.values, *table.names]) for table in tables)
    names: dict[int, str] = {}
    values_by_key: dict[str, int] = {}
    sources: dict[int, str] = {}
    for table in tables:
        for value, name in sorted(table.names.items()):
            if to_name_key(name) in values_by_key:
                continue
            if value in names:
                _log.warning(
                    "label %d is %r in %s but %r in %s, which becomes label %d; rename it if they are one structure",
                    *(value, names[value], sources[value], name, table.source, unused_value),
                )
                value, unused_value = unused_value, unused_value + 1
            values_by_key[to_name_key(name)], names[value], sources[value] = value, name, table.source
    mappings = [{value: values_by_key[to_name_key(name)] for value, name in table.names.items()} for table in tables]
    _check_unnamed_values(tables, mappings)
    _log_changes(tables, mappings, names)
    return NameMatch(dict(sorted(names.items())), mappings)


def has_structure_names(names: Mapping[int, str]) -> bool:
    """Return whether there are `names` and none is a default name, so that they say what a file annotates."""
    return bool(names) and not any(_DEFAULT_NAME.fullmatch(to_name_key(name)) for name in names.values())


def has_class_names(names: Mapping[int, str]) -> bool:
    """Return whether `names` are structure names that differ in more than a number, unlike "cell", "cell_2"."""
    return has_structure_names(names) and len({_NUMBERING.sub("", to_name_key(name)) for name in names.values()}) > 1


def to_name_key(name: str) -> str:
    """Return the form of `name` that is compared: without differences in letter case or white space."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _drop_unmatched_default_names(tables: Sequence[LabelTable]) -> Sequence[LabelTable]:
    """Treat segments with default names as unnamed, unless every named file has the same default names.

    Default names count the segments that were ever created, so deleting and redrawing one changes its name.
    """
    defaults = [
        {to_name_key(name): value for value, name in table.names.items() if _DEFAULT_NAME.fullmatch(to_name_key(name))}
        for table in tables
    ]
    if len({frozenset(values) for table, values in zip(tables, defaults) if table.names}) == 1:
        return tables
    first_uses: dict[str, tuple[LabelTable, int]] = {}
    for table, values in zip(tables, defaults):
        for key, value in values.items():
            first, first_value = first_uses.setdefault(key, (table, value))
            if first_value != value and first.names.keys() != table.names.keys():
                raise InputError(
                    f"{table.source}: {table.names[value]} is label {value}, but label {first_value} in "
                    f"{first.source}, which has other segments; name the segments after their structures"
                )
    return [
        table._replace(names={value: name for value, name in table.names.items() if to_name_key(name) not in values})
        for table, values in zip(tables, defaults)
    ]


def _check_unnamed_values(tables: Sequence[LabelTable], mappings: Sequence[Mapping[int, int]]) -> None:
    """Reject an unnamed label whose value the named files use inconsistently."""
    conflicts = {
        value: f"{table.source} has {table.names[old]!r} as label {old}, unlike the other named files"
        for table, mapping in zip(tables, mappings)
        for old, new in mapping.items()
        if old != new and mapping.get(new) != new  # else it repeats a name of its own file
        for value in (old, new)
    }
    for table, mapping in zip(tables, mappings):
        for value in set(table.values) - {0, *mapping}:
            if value in conflicts:
                raise InputError(
                    f"{table.source}: label {value} has no segment name, so it cannot be matched: {conflicts[value]}; "
                    "name the segments of every file, or give each structure one value in all files"
                )


def _log_changes(tables: Sequence[LabelTable], mappings: Sequence[Mapping[int, int]], names: Mapping[int, str]) -> None:
    for table, mapping in zip(tables, mappings):
        if len(set(mapping.values())) < len(mapping):
            _log.warning("%s: segments with the same name are merged into one label", table.source)
    if changed_count := sum(any(old != new for old, new in mapping.items()) for mapping in mappings):
        numbering = ", ".join(f"{value} {name}" for value, name in sorted(names.items()))
        _log.info(
            "segments are matched by name, which renumbers %d of %d files: %s", changed_count, len(tables), numbering
        )
