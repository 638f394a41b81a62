"""The unit in which the sizes of an image's regions are reported."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusion_engine.core.geometry import Grid

_MAX_MICROSCOPIC_MM = 0.1  # an image with finer pixels is measured in micrometres


class SizeUnit(NamedTuple):
    """A unit of length, as the suffix of column names, and the size of a voxel in it."""

    suffix: str  # "um", "mm", or "px" without a calibration
    axes: tuple[int, ...]  # the two or three of (z, y, x) along which the image extends
    spacing: tuple[float, ...]  # along `axes`
    voxel_size: float  # an area or a volume

    @classmethod
    def from_pixel_size(cls, grid: Grid, pixel_size: Sequence[float | None]) -> "SizeUnit":
        """Choose the unit of `grid`, whose `pixel_size` is in millimetres, and None along an uncalibrated axis."""
        axes = tuple(axis for axis in range(3) if 1 not in grid.shape or axis != grid.shape.index(1))
        sides = [side for axis in axes if (side := pixel_size[axis])]
        if len(sides) < len(axes):
            return cls("px", axes, (1.0,) * len(axes), 1.0)
        suffix, scale = ("um", 1000) if min(sides) < _MAX_MICROSCOPIC_MM else ("mm", 1)
        size = grid.voxel_volume if len(axes) == 3 else math.prod(sides)
        return cls(suffix, axes, tuple(scale * side for side in sides), size * scale ** len(axes))

    @property
    def size_column(self) -> str:
        """The name of a column of sizes, such as area_um2 or volume_px."""
        exponent = "" if self.suffix == "px" else len(self.axes)
        return f"{'volume' if len(self.axes) == 3 else 'area'}_{self.suffix}{exponent}"
