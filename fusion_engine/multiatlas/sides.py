"""Read the side of the body from a name, such as "Left hippocampus", "Parotid_L", "RightEye" or "ctx-lh-insula"."""

import re
from collections.abc import Iterable, Mapping, Sequence

_SIDES = dict.fromkeys(("left", "l", "lt", "lh"), "left") | dict.fromkeys(("right", "r", "rt", "rh"), "right")
_CAMEL_CASE_SIDE = re.compile(r"Left|Right|(?<=[a-z])[LR]$")  # other capitals are abbreviations, as in "LOrG"
# The heart's left and right parts are not mirror images of each other.
_CARDIAC_NAME = re.compile(r"(heart )?(ventricle|ventricular|atrium|atrial|coronary)\b.*")


def split_side(name: str) -> tuple[str | None, str]:
    """Return "left", "right" or None, and the other words of `name` in lower case."""
    words = re.findall(r"[^\W_]+", _CAMEL_CASE_SIDE.sub(r" \g<0> ", name).lower())
    sides = [word for word in words if word in _SIDES]
    structure = " ".join(word for word in words if word not in _SIDES)
    if len(sides) != 1 or _CARDIAC_NAME.fullmatch(structure):
        return None, " ".join(words)
    return _SIDES[sides[0]], structure


def has_sides(names: Mapping[int, str]) -> bool:
    return any(split_side(name)[0] for name in names.values())


def pair_sides[Key](names: Mapping[Key, str]) -> list[tuple[Key, Key]]:
    """Return the (left, right) keys of each structure that `names` has once on each side."""
    keys: dict[tuple[str | None, str], list[Key]] = {}
    for key, name in names.items():
        keys.setdefault(split_side(name), []).append(key)
    return [
        (left[0], right[0])
        for (side, structure), left in keys.items()
        if side == "left" and len(left) == len(right := keys.get(("right", structure), [])) == 1
    ]


def map_to_opposite[Key](pairs: Iterable[tuple[Key, Key]]) -> dict[Key, Key]:
    """Map both keys of each pair to the other."""
    return {key: other for left, right in pairs for key, other in ((left, right), (right, left))}


def add_opposite_values(values: Sequence[int], names: Mapping[int, str]) -> set[int]:
    """Return the label `values`, and those that `names` has for the same structures on the other side."""
    opposite = map_to_opposite(pair_sides(names))
    return {*values, *(opposite[value] for value in values if value in opposite)}
