"""An image and its strokes as plain arrays, which a worker thread may read while the user paints."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fusion_engine.core.volume import to_tczyx
from fusion_engine.imaging.conversion import is_grayscale
from fusion_engine.runtime.errors import UsageError

type PlaneIndex = tuple[int, int]  # the frame and the slice

_RGB_SAMPLE_COUNT = 3  # a fourth is alpha


def check_axes(axes: str, shape: tuple[int, ...]) -> None:
    """Reject `axes` unless they name each axis of a layer of `shape`."""
    if not (len(axes) == len(shape) == len(set(axes) & set("TCZYX")) and {"Y", "X"} <= set(axes)):
        raise UsageError(
            f"the layer has the shape {shape}, so Axes needs {len(shape)} different letters of T, Z, C, Y and X, "
            f"with Y and X; got {axes!r}"
        )


def select_axes(axes: str, **indices: int | slice) -> tuple[int | slice, ...]:
    """Return the index of an array with `axes` that applies `indices`, given by letter, and keeps the other axes."""
    return tuple(indices.get(letter, slice(None)) for letter in axes)


@dataclass(frozen=True, eq=False)
class PaintedImage:
    """The arrays of one image's layers. They all have `axes`, followed by the samples if the layer is RGB."""

    name: str
    key: Hashable  # changes whenever the pixels or the axes do
    layer_arrays: tuple[Any, ...]  # NumPy, Dask or Zarr arrays
    axes: str
    layer_strokes: np.ndarray  # 0 where unpainted; the same along a C axis
    path: Path | None = None  # from which the layers were read

    @property
    def strokes(self) -> np.ndarray:
        """A (frame, z, y, x) view of the strokes."""
        return to_tczyx(self.layer_strokes, self.axes)[:, 0]

    @property
    def channel_count(self) -> int:
        return sum(self._sample_counts) * dict(zip(self.axes, self.layer_strokes.shape)).get("C", 1)

    def list_painted_planes(self) -> list[PlaneIndex]:
        return [(frame, z) for frame, z in np.argwhere(self.strokes.any(axis=(2, 3))).tolist()]

    def read_plane(self, index: PlaneIndex) -> np.ndarray:
        """Read one (channel, y, x) plane."""
        return self.read_block(index[0], slice(index[1], index[1] + 1))[:, 0]

    def read_block(self, frame: int, slices: slice = slice(None)) -> np.ndarray:
        """Read the (channel, z, y, x) `slices` of one frame."""
        index = select_axes(self.axes, T=slice(frame, frame + 1), Z=slices)
        return np.concatenate(list(self._iter_layer_blocks(index)))

    @cached_property
    def _sample_counts(self) -> list[int]:
        """The number of RGB samples to read from each layer. As in a file, equal samples are one grey channel."""
        middle = select_axes(self.axes, T=self.strokes.shape[0] // 2, Z=self.strokes.shape[1] // 2)
        return [
            1 if array.ndim == len(self.axes) or is_grayscale(_split_rgb(array[middle])) else _RGB_SAMPLE_COUNT
            for array in self.layer_arrays
        ]

    def _iter_layer_blocks(self, index: tuple[int | slice, ...]) -> Iterator[np.ndarray]:
        for array, sample_count in zip(self.layer_arrays, self._sample_counts):
            block = np.asarray(array[index])
            samples = [block] if block.ndim == len(self.axes) else _split_rgb(block)[:sample_count]
            yield from (to_tczyx(sample, self.axes)[0] for sample in samples)


def _split_rgb(block: Any) -> np.ndarray:
    return np.moveaxis(np.asarray(block), -1, 0)[:_RGB_SAMPLE_COUNT]
