"""Place NumPy arrays in world coordinates. Every other kind of image has its own geometry."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusion_engine.core.volume import Volume
from fusion_engine.io.adapters import convert_to_volume
from fusion_engine.io.formats.itk import build_itk_volume
from fusion_engine.runtime.errors import UsageError

_DIRECTION_SIZES = 4, 9  # of one 2D or 3D matrix
_UNIT_TOLERANCE = 0.01  # on the length of a direction's columns, which may be rounded


class ArrayGeometry(NamedTuple):
    """The `spacing`, `direction` and `origin` arguments. The last two are as in SimpleITK: LPS, with x first."""

    spacing: Sequence[float] | None = None
    direction: Any = None
    origin: Sequence[float] | None = None

    def load_volume(self, source: Any, name: str) -> Volume:
        """Convert any kind of image to a volume, and apply the geometry if it is an array."""
        volume = convert_to_volume(source, self.spacing, name)
        if not hasattr(source, "__array__") or volume.header.has_world_coordinates:
            return volume
        if self.direction is None and self.origin is None:
            return volume if self.spacing is None else replace(volume, header=replace(volume.header, unit="mm"))
        ndim = min(np.ndim(source), 3)
        direction = _parse_numbers("direction", np.eye(ndim) if self.direction is None else self.direction, ndim**2)
        origin = _parse_numbers("origin", np.zeros(ndim) if self.origin is None else self.origin, ndim)
        if not np.allclose(np.linalg.norm(direction.reshape(ndim, ndim), axis=0), 1, atol=_UNIT_TOLERANCE):
            raise UsageError(f"direction must have columns of length 1, without the spacing, got {self.direction}")
        frame = volume.values[0, 0].reshape(*volume.grid.shape[-ndim:], 1)
        grid = build_itk_volume(name, frame, direction, volume.grid.spacing[::-1][:ndim], origin).grid
        return replace(volume, grid=grid, header=replace(volume.header, has_world_coordinates=True))

    def list_per_image(self, count: int) -> list["ArrayGeometry"]:
        """Return the geometry of each of `count` images. Each argument is common to all, or a list of `count`."""
        columns = []
        for name, value in self._asdict().items():
            if not _is_per_image(name, value):
                value = [value] * count
            if len(value) != count:
                raise UsageError(f"{name} has {len(value)} entries, but there are {count} images")
            columns.append(value)
        return list(map(ArrayGeometry._make, zip(*columns)))


def _is_per_image(name: str, value: Any) -> bool:
    if not isinstance(value, list | tuple | np.ndarray) or all(map(np.isscalar, value)):
        return False
    sizes = [0 if entry is None else np.size(entry) for entry in value]
    return name != "direction" or not (sum(sizes) in _DIRECTION_SIZES and set(sizes) == {len(value)})


def _parse_numbers(name: str, value: Any, count: int) -> np.ndarray:
    numbers = np.ravel(value)
    if numbers.dtype.kind not in "iuf" or len(numbers) != count or not np.isfinite(numbers).all():
        raise UsageError(f"{name} must be {count} numbers, as SimpleITK's Get{name.title()} returns them, got {value}")
    return numbers.astype(float)
