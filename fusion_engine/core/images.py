"""Images and label maps: distinct types, so that label values are never averaged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fusion_engine.core.geometry import Box, Grid
from fusion_engine.core.label_legend import Color, LabelLegend
from fusion_engine.core.label_names import LabelTable
from fusion_engine.core.limits import MAX_LABEL_VALUE, MAX_LABELS, check_label_count
from fusion_engine.core.run_length import find_runs
from fusion_engine.core.volume import DEFAULT_HEADER, Header
from fusion_engine.runtime.errors import InputError

_MAX_SCANNED_LABELS = 8  # up to this many labels, one pass over the voxels per label is fastest
_MAX_TRANSLATED_VOXELS = 2**14  # up to this many voxels, `bytes.translate` finds the values fastest
_NONZERO_BYTES = bytes(range(1, 256))
_LABEL_TOLERANCE = 0.05  # distance from an integer: accepts scaled storage, rejects interpolated labels


@dataclass(frozen=True, eq=False)
class Image:
    """Finite float32 intensities, (z, y, x). A 2D image has one slice."""

    voxels: np.ndarray
    grid: Grid
    name: str = "image"  # identifies it in messages
    valid: np.ndarray | None = None  # False where there is no intensity: NaN, infinity or fill
    header: Header = DEFAULT_HEADER
    fill: np.ndarray | None = None  # True at a constant fill outside the field of view, where `valid` is False

    def crop(self, box: Box) -> "Image":
        valid, fill = (None if mask is None else mask[box] for mask in (self.valid, self.fill))
        return Image(np.ascontiguousarray(self.voxels[box]), self.grid.crop(box), self.name, valid, fill=fill)


@dataclass(frozen=True, eq=False)
class LabelMap:
    """Labels as (z, y, x) `indices` into `values`, the sorted int64 label values, which start with 0."""

    indices: np.ndarray  # uint8, or uint16 for more than 256 values
    values: np.ndarray
    grid: Grid
    name: str = "labels"
    header: Header = DEFAULT_HEADER
    names: Mapping[int, str] = field(default_factory=dict)  # segment names by label value, empty segments included
    palette: np.ndarray | None = None  # (label value, RGB) colours of an indexed file
    colors: Mapping[int, Color] = field(default_factory=dict)  # segment colours by label value

    @property
    def legend(self) -> LabelLegend:
        """The names and colours of the segments, or the colours of the palette."""
        colors = [] if self.palette is None else self.palette.tolist()
        palette_colors = {value: tuple(colors[value]) for value in self.values[1:].tolist() if value < len(colors)}
        return LabelLegend(self.names, {**palette_colors, **self.colors})

    def with_legend(self, legend: LabelLegend) -> "LabelMap":
        """Return the labels with the names and colours of `legend` instead of their own."""
        return replace(self, names=legend.names, colors=legend.colors)

    @property
    def table(self) -> LabelTable:
        return LabelTable(self.name, self.values.tolist(), self.names)

    @classmethod
    def from_values(cls, labels: np.ndarray, grid: Grid, name: str = "labels") -> "LabelMap":
        """Create a label map from label values of any dtype. Floats must be close to integers."""
        flat = labels.reshape(-1)
        if labels.dtype == np.uint8 and (values := _find_uint8_values(flat)) is not None:
            indices = np.require(labels, None, ["C", "W", "E"])
            if values[-1] >= len(values):
                table = np.searchsorted(values, np.arange(values[-1] + 1)).astype(np.uint8)
                indices = _apply_lookup_table(table, indices)
            return cls(indices, values, grid, name)
        starts, lengths = find_runs(flat)
        values, indices = _factorize_labels(_to_integer_labels(flat[starts], name))
        check_label_count(name, len(values))
        return cls(np.repeat(indices, lengths).reshape(labels.shape), values, grid, name)

    def to_values(self) -> np.ndarray:
        """Return the (z, y, x) label values, in the narrowest unsigned dtype that holds them."""
        return _apply_lookup_table(self.values.astype(np.min_scalar_type(self.values[-1])), self.indices)

    def remap_indices(self, values: np.ndarray) -> "LabelMap":
        """Return the same labels as indices into `values`, a sorted superset of this map's values."""
        if len(values) == len(self.values):
            return self
        table = np.searchsorted(values, self.values).astype(get_index_dtype(values))
        return replace(self, indices=_apply_lookup_table(table, self.indices), values=values)

    def replace_values(self, mapping: Mapping[int, int]) -> "LabelMap":
        """Return the labels with each value in `mapping` replaced. Several values may map to one, or to 0."""
        if not mapping:
            return self
        replaced = np.array([mapping.get(value, value) for value in self.values.tolist()])
        if np.array_equal(replaced, self.values):
            return self
        values, table = _factorize_labels(replaced)
        return replace(self, indices=_apply_lookup_table(table, self.indices), values=values)

    def crop(self, box: Box) -> "LabelMap":
        indices = np.ascontiguousarray(self.indices[box])
        return LabelMap(indices, self.values, self.grid.crop(box), self.name, names=self.names, colors=self.colors)


@dataclass(frozen=True, eq=False)
class Scan:
    """One target or atlas: its modalities on one grid, and the annotations of its manifest row."""

    id: str
    channels: tuple[Image, ...]
    labels: LabelMap | None = None
    landmarks: dict[str, np.ndarray] | None = None  # LPS millimetres, by name
    mask: np.ndarray | None = None  # False where a target is ignored, or the labels of an atlas are unknown
    subject: str | None = None
    phase: str | None = None  # upper case
    frame: tuple[int, int] | None = None  # in a cine: the index from 0, and the number of frames
    modalities: tuple[str, ...] = ()  # the names of the channels after the first, if known
    annotated_values: tuple[int, ...] | None = None  # the label values that `labels` annotates; None for all
    annotated_names: tuple[str, ...] = ()  # more of them by name, until `match_scan_labels` finds their values

    @property
    def image(self) -> Image:
        return self.channels[0]

    @property
    def grid(self) -> Grid:
        return self.image.grid


def get_index_dtype(values: np.ndarray) -> type[np.unsignedinteger]:
    """Return the narrowest dtype for indices into the label `values`."""
    return np.uint8 if len(values) <= 256 else np.uint16


def merge_label_values(label_maps: Sequence[LabelMap]) -> tuple[LabelMap, ...]:
    """Reindex the label maps to the union of their values, so that equal indices mean equal labels."""
    values = np.array(sorted({value for labels in label_maps for value in labels.values.tolist()}))
    check_label_count(f"{label_maps[0].name}, with the other label maps", len(values))
    return tuple(labels.remap_indices(values) for labels in label_maps)


def _find_uint8_values(flat: np.ndarray) -> np.ndarray | None:
    """Return the sorted distinct uint8 values, 0 included; None if there are too many voxels and labels."""
    if len(flat) <= _MAX_TRANSLATED_VOXELS:
        absent = _NONZERO_BYTES.translate(None, flat.tobytes())
        return np.frombuffer(b"\0" + _NONZERO_BYTES.translate(None, absent), np.uint8).astype(np.int64)
    if (max_value := int(flat.max())) < _MAX_SCANNED_LABELS:
        content = flat.tobytes()  # searching bytes stops at the first match
        return np.array([value for value in range(max_value + 1) if value in (0, max_value) or value in content])
    return None


def _apply_lookup_table(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `table[indices]`. For uint8, `bytes.translate` is several times faster than NumPy."""
    if not table.dtype == indices.dtype == np.uint8:
        return table[indices]
    translated = bytearray(np.ascontiguousarray(indices).data).translate(table.tobytes().ljust(256))
    return np.frombuffer(translated, np.uint8).reshape(indices.shape)


def _factorize_labels(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values, 0 included, and the index of each of `numbers` into them."""
    if numbers.max() >= MAX_LABELS:
        values = np.union1d(numbers, [0])
        return values, np.searchsorted(values, numbers).astype(get_index_dtype(values))
    present = np.bincount(numbers) > 0  # a table is several times faster than sorting
    present[0] = True
    values = np.flatnonzero(present)
    return values, (present.cumsum() - 1).astype(get_index_dtype(values))[numbers]


def _to_integer_labels(values: np.ndarray, name: str) -> np.ndarray:
    """Convert label values to int64. Raise `InputError` if any is fractional or out of range."""
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            rounded = np.rint(values)
            fractional = np.unique(values[~(np.abs(values - rounded) <= _LABEL_TOLERANCE + 1e-6)])
        if len(fractional):
            examples = ", ".join(f"{value:g}" for value in fractional[:: -(-len(fractional) // 5)])
            raise InputError(
                f"{name}: labels must be whole numbers, but it contains {examples}; it may be an "
                "intensity image, or labels resampled without nearest-neighbour interpolation"
            )
        values = rounded
    for extreme in (values.min().item(), values.max().item()):
        if not 0 <= extreme <= MAX_LABEL_VALUE:
            raise InputError(f"{name}: label value {extreme:g} is outside the range 0 to 2^53")
    return values.astype(np.int64)
