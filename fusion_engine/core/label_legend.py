"""The names and colours of label values."""

import colorsys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusion_engine.core.colors import decode_colors, has_color_values

type Color = tuple[int, int, int]  # red, green and blue, from 0 to 255

_HUE_STEP = 0.381966  # the golden angle in turns, which keeps the hues of nearby label values apart


@dataclass(frozen=True)
class LabelLegend:
    """Names and colours by label value. Either may be missing for any value, and label 0 has neither."""

    names: Mapping[int, str] = field(default_factory=dict)
    colors: Mapping[int, Color] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.names or self.colors)

    @property
    def values(self) -> list[int]:
        """The sorted label values that have a name or a colour."""
        return sorted({*self.names, *self.colors})

    def get_name(self, value: int) -> str:
        """Return the name of `value`, or "label 44" if it has none."""
        return self.names.get(value) or f"label {value}"

    def get_color(self, value: int) -> Color:
        """Return the colour of `value`, or its default colour."""
        return self.colors.get(value) or get_default_color(value)

    def get_hex_color(self, value: int) -> str:
        return "#{:02x}{:02x}{:02x}".format(*self.get_color(value))

    def merge(self, other: "LabelLegend | None") -> "LabelLegend":
        """Return the entries of both legends. Those of `other` take precedence."""
        return LabelLegend({**self.names, **other.names}, {**self.colors, **other.colors}) if other else self

    def select(self, values: Iterable[int]) -> "LabelLegend":
        """Return the entries for `values` only: a colour table may list thousands of unused labels."""
        selected = sorted(map(int, values))
        return LabelLegend(
            {value: self.names[value] for value in selected if value in self.names},
            {value: self.colors[value] for value in selected if value in self.colors},
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the legend as JSON data, sorted by label value."""
        return {
            "names": {str(value): name for value, name in sorted(self.names.items())},
            "colors": {str(value): list(color) for value, color in sorted(self.colors.items())},
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any] | None) -> "LabelLegend":
        """Invert `to_dict`. None gives an empty legend."""
        names, colors = ((data or {}).get(key, {}) for key in ("names", "colors"))
        return cls(
            {int(value): str(name) for value, name in names.items()},
            {int(value): (int(red), int(green), int(blue)) for value, (red, green, blue) in colors.items()},
        )


def get_default_color(value: int) -> Color:
    """Return a bright colour that depends only on the label value. A label of an RGB label map keeps its colour."""
    if has_color_values([value]):
        red, green, blue = decode_colors(np.array(value)).tolist()
    else:
        hue = ((value - 1) * _HUE_STEP + 0.02) % 1
        red, green, blue = (round(255 * component) for component in colorsys.hsv_to_rgb(hue, 0.8, 1))
    return red, green, blue
