"""The layers of one image in the Pixels widget: its channels, its strokes, and the predictions on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from napari.layers import Labels
from napari.utils.colormaps import Colormap

from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.volume import to_tczyx
from fusion_engine.runtime.errors import UsageError
from fusion_engine.viewer import display
from fusion_engine.viewer.display import Layer
from fusion_engine.viewer.painted_image import PaintedImage, PlaneIndex, check_axes
from fusion_engine.viewer.stroke_files import StrokeBackup

METADATA_KEY = "fusion_engine"  # in a layer's metadata: a dict of what this plugin knows about it
_MAX_GUESSED_CHANNELS = 4  # an unnamed axis up to this long is taken for channels
_MAX_PREVIEW_SIDE, _PREVIEW_GRID = 1536, 256  # of the previewed part of a larger plane, which moves in steps
_TRANSFORM_NAMES = ("scale", "translate", "rotate", "shear", "units", "axis_labels")


def get_metadata(layer: Layer) -> dict[str, Any]:
    return layer.metadata.get(METADATA_KEY, {})


def get_shape(layer: Layer) -> tuple[int, ...]:
    """Return the full-resolution shape of an image layer, without its RGB samples."""
    return tuple(_get_array(layer).shape[: layer.ndim])


def guess_axes(layer: Layer) -> str:
    """Name the layer's axes: as its reader or its TIFF file does, or else by their lengths."""
    shape = get_shape(layer)
    labels = "".join(label[:1] for label in layer.axis_labels).upper()
    for axes in (get_metadata(layer).get("axes", ""), labels, _read_tiff_axes(layer)):
        try:
            check_axes(axes, shape)
        except UsageError:
            continue
        return axes
    leading = shape[:-2]
    letters = list("TZ"[max(2 - len(leading), 0) :])
    if leading and (len(leading) == 3 or (min(leading) <= _MAX_GUESSED_CHANNELS and not layer.rgb)):
        letters = letters[len(leading) < 3 :]
        letters.insert(int(np.argmin(leading)), "C")
    return "".join(letters) + "YX"


class Annotation:
    """The strokes on the image whose channels are `image_layers`.

    Its layers have the image's shape. Along a C axis they repeat one array, so that a stroke is on every channel.
    """

    def __init__(self, viewer: Any, image_layers: Sequence[Layer], axes: str, strokes_layer: Layer = None) -> None:
        check_axes(axes, get_shape(image_layers[0]))
        self._viewer, self.image_layers, self.axes = viewer, list(image_layers), axes
        self.shape, self.name = get_shape(image_layers[0]), image_layers[0].name
        self.backup, self.has_new_strokes = StrokeBackup(self.name), False
        self.data_version = 0
        self.prediction_layer: Layer = None
        self.uncertainty_layer: Layer = None
        self._shown_index: tuple[int | slice, ...] | None = None
        self.strokes_layer: Layer = strokes_layer
        if strokes_layer is None:
            self.strokes_layer = self._add_labels(self._create_array(), f"{self.name} strokes", opacity=1)
            self.strokes_layer.brush_size = 4
        self.set_image_layers(image_layers)

    def set_image_layers(self, layers: Sequence[Layer]) -> None:
        """Use `layers` as the channels, and record them so that a reopened widget finds its strokes."""
        self.image_layers = list(layers)
        stored = {"image_ids": [layer.unique_id for layer in layers], "axes": self.axes}
        self.strokes_layer.metadata[METADATA_KEY] = get_metadata(self.strokes_layer) | stored

    def set_axes(self, axes: str) -> None:
        """Rename the axes. Strokes along a new C axis are merged, and the old layer is kept in case they overlap."""
        check_axes(axes, self.shape)
        previous, self.axes = self.axes, axes
        self.remove_preview()
        if previous.find("C") != axes.find("C"):
            old_layer, strokes = self.strokes_layer, self._create_array()
            old = np.asarray(old_layer.data)
            strokes[...] = old.max(axis=axes.index("C"), keepdims=True) if "C" in axes else old
            if not np.array_equal(strokes, old):
                self._add_labels(old, f"{old_layer.name} ({previous})", visible=False)
            old_layer.data = strokes
        self.set_image_layers(self.image_layers)

    def to_painted_image(self) -> PaintedImage:
        if (strokes := np.asarray(self.strokes_layer.data)).shape != self.shape:
            raise UsageError(f"{self.strokes_layer.name} has the shape {strokes.shape}, expected {self.shape}")
        if other := next((layer for layer in self.image_layers if get_shape(layer) != self.shape), None):
            raise UsageError(f"{other.name} has the shape {get_shape(other)}, but {self.name} has {self.shape}")
        paths = {get_metadata(layer).get("path") or layer.source.path for layer in self.image_layers}
        path = paths.pop() if len(paths) == 1 else None
        key = tuple(str(layer.unique_id) for layer in self.image_layers), self.axes, self.data_version
        arrays = tuple(map(_get_array, self.image_layers))
        return PaintedImage(self.name, key, arrays, self.axes, strokes, Path(path) if path else None)

    def get_strokes(self) -> np.ndarray:
        """Return a (frame, z, y, x) view of the strokes."""
        return to_tczyx(np.asarray(self.strokes_layer.data), self.axes)[:, 0]

    def add_strokes(self, added: np.ndarray) -> None:
        """Paint the (frame, z, y, x) strokes `added` on the unpainted pixels."""
        strokes = self.get_strokes()
        np.copyto(strokes, added, where=strokes == 0)
        self.strokes_layer.refresh()
        self.has_new_strokes = True

    def get_view(self) -> tuple[PlaneIndex, tuple[slice, slice]] | None:
        """Return the plane in view and the part of it to preview; None unless one of its YX planes is displayed."""
        dims, layer = self._viewer.dims, self.strokes_layer
        offset = dims.ndim - len(self.axes)
        if set(dims.displayed) != {offset + self.axes.index(letter) for letter in "YX"}:
            return None
        point = np.array(dims.point)
        point[list(dims.displayed)] = self._viewer.scene.camera.center[-2:]
        position = dict(zip(self.axes, np.rint(layer.world_to_data(point[offset:])).astype(int).tolist()))
        sizes = dict(zip(self.axes, self.shape))
        if not all(0 <= position[letter] < sizes[letter] for letter in "TZ" if letter in sizes):
            return None
        box = _select_window(position["Y"], sizes["Y"]), _select_window(position["X"], sizes["X"])
        return (position.get("T", 0), position.get("Z", 0)), box

    def show_preview(self, index: PlaneIndex, box: tuple[slice, slice], maps: Sequence[np.ndarray]) -> None:
        """Replace the preview by `maps`, the labels and the uncertainty in `box` of the plane `index`."""
        for layer, values in zip((self.prediction_layer, self.uncertainty_layer), maps):
            array = to_tczyx(np.asarray(layer.data), self.axes)[:, 0]
            if self._shown_index:
                array[self._shown_index] = 0
            array[*index, *box] = values
            layer.refresh()
        self._shown_index = (*index, *box)

    def ensure_preview_layers(self) -> None:
        """Add the preview's layers below the strokes, unless both are in the viewer."""
        layers = self._viewer.layers
        if all(layer is not None and layer in layers for layer in (self.prediction_layer, self.uncertainty_layer)):
            return
        self.remove_preview()
        active = layers.selection.active
        self.prediction_layer = self._add_labels(self._create_array(), "Preview", opacity=0.35)
        self.prediction_layer.colormap = self.strokes_layer.colormap
        self.prediction_layer.editable = False
        self.prediction_layer.metadata[METADATA_KEY] = {"is_preview": True}
        self.uncertainty_layer = self._viewer.add_image(
            self._create_array(),
            name="Uncertainty",
            rgb=False,
            contrast_limits=(0, 100),
            colormap=Colormap([(0, 1, 1, 0), (0, 1, 1, 1)], name="transparent to cyan"),
            metadata={METADATA_KEY: {"is_preview": True}},
            **self._get_transform(),
        )
        for layer in (self.prediction_layer, self.uncertainty_layer):
            layers.move(layers.index(layer), layers.index(self.strokes_layer))
        layers.selection.active = self.strokes_layer if active is None else active

    def remove_preview(self) -> None:
        layers = [layer for layer in (self.prediction_layer, self.uncertainty_layer) if layer is not None]
        self.prediction_layer = self.uncertainty_layer = self._shown_index = None
        display.remove_layers(self._viewer, layers)

    def add_segmentation(self, labels: np.ndarray, legend: LabelLegend) -> Layer:
        """Add the (frame, z, y, x) `labels` as a new layer, which is the user's to keep or edit."""
        array = self._create_array()
        to_tczyx(array, self.axes)[:, 0] = labels
        colors = {"colormap": display.create_colormap(legend), "features": display.create_features(legend)}
        layer, layers = (
            self._add_labels(array, f"{self.name} segmentation", opacity=0.35, **colors),
            self._viewer.layers,
        )
        if self.strokes_layer in layers:
            layers.move(layers.index(layer), layers.index(self.strokes_layer))
            layers.selection.active = self.strokes_layer
        return layer

    def _create_array(self) -> np.ndarray:
        """Return zeros of the image's shape that share their memory along C. Untouched pages take no memory."""
        array = np.zeros([1 if letter == "C" else size for letter, size in zip(self.axes, self.shape)], np.uint8)
        strides = [0 if letter == "C" else stride for letter, stride in zip(self.axes, array.strides)]
        return np.lib.stride_tricks.as_strided(array, self.shape, strides) if "C" in self.axes else array

    def _add_labels(self, array: np.ndarray, name: str, **options: Any) -> Layer:
        return self._viewer.add_layer(Labels(array, name=name, **self._get_transform(), **options))

    def _get_transform(self) -> dict[str, Any]:
        layer = self.image_layers[0]
        return {name: getattr(layer, name) for name in _TRANSFORM_NAMES} | {"affine": layer.affine.affine_matrix}


def _get_array(layer: Layer) -> Any:
    return layer.data[0] if layer.multiscale else layer.data


def _read_tiff_axes(layer: Layer) -> str:
    if not str(layer.source.path).lower().endswith((".tif", ".tiff")):
        return ""
    try:
        with tifffile.TiffFile(layer.source.path) as file:
            axes = file.series[0].axes
    except (OSError, tifffile.TiffFileError):
        return ""
    return axes.removesuffix("S") if layer.rgb else axes.replace("S", "C")


def _select_window(center: int, size: int) -> slice:
    start = round((center - _MAX_PREVIEW_SIDE / 2) / _PREVIEW_GRID) * _PREVIEW_GRID
    start = max(min(start, size - _MAX_PREVIEW_SIDE), 0)
    return slice(start, min(start + _MAX_PREVIEW_SIDE, size))
