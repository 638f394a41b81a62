"""Show volumes as napari layers: in storage order, so that edits map back to files, but upright and to scale."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, Self

import numpy as np
from napari.utils.colormaps import DirectLabelColormap
from vispy import gloo

from fusion_engine.core.geometry import Grid
from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.core.orientation import find_canonical_reordering
from fusion_engine.core.volume import Volume, make_placeholder_array
from fusion_engine.io.manifest import Row
from fusion_engine.io.stacks import open_stack

type Layer = Any  # napari passes proxies to plugins, so compare layers with ==, never with `is`
type LayerData = tuple[np.ndarray, dict[str, Any]]  # an array, and the keyword arguments of its layer

_ANATOMICAL_LABELS = ("S-I", "A-P", "R-L")  # the directions of the displayed axes: down, down or right, and right
_CHANNEL_COLORMAPS = ("green", "magenta", "cyan", "yellow", "red", "blue")
_MAX_MICROMETER_SPACING_MM = 0.05  # finer images are scaled in micrometres
_PAINTABLE_VALUES = range(1, 256)  # have a colour before they are first painted


@dataclass(frozen=True)
class Layout:
    """How the (frame, z, y, x) arrays of one grid are displayed. Axes of length 1 before y are dropped."""

    metadata: Volume  # its values are a placeholder
    axes: str  # the letters of the layer's axes: a subsequence of TZYX
    shape: tuple[int, ...]
    order: tuple[int, ...]  # of the layer's axes: the sliders, then the vertical and the horizontal axis
    layer_options: dict[str, Any]

    @classmethod
    def from_volume(cls, volume: Volume) -> Self:
        """Lay out `volume`. One with world coordinates gets the radiological orientation nearest to its axes."""
        grid, header = volume.grid, volume.header
        letters = "TTYX" if header.axes == "TYX" else "TZYX"  # a 2D time-lapse has time on its z axis
        is_calibrated = header.has_world_coordinates or bool(header.unit)
        is_microscopic = is_calibrated and min(grid.spacing) < _MAX_MICROMETER_SPACING_MM
        scale = np.array([1, *np.multiply(grid.spacing, 1000 if is_microscopic else 1)])
        labels, order = list(letters.lower()), [1, 2, 3]
        if letters[1] == "T":
            scale[1] = 1
        elif not header.has_slice_spacing:
            scale[1] = scale[2]
        if header.has_world_coordinates and header.axes != "TYX":
            reordering = find_canonical_reordering(Grid((2, 2, 2), grid.affine / [*grid.spacing, 1]))
            order = [axis + 1 for axis in reordering.order]
            for world_axis, axis in enumerate(order):
                scale[axis] *= -1 if (world_axis in reordering.flipped) != (world_axis == 0) else 1
                labels[axis] = _ANATOMICAL_LABELS[world_axis]
            order.sort(key=lambda axis: axis - 1 != grid.slice_axis)
        shape = np.array([len(volume.values), *grid.shape])
        kept = [axis for axis in range(4) if axis > 1 or shape[axis] > 1]
        unit = ("um" if is_microscopic else "mm") if is_calibrated else "pixel"
        options = {
            "scale": scale[kept],
            "translate": (np.maximum(-scale, 0) * (shape - 1))[kept],
            "axis_labels": [labels[axis] for axis in kept],
            "units": ["pixel" if letters[axis] == "T" else unit for axis in kept],
        }
        kept_order = tuple(kept.index(axis) for axis in (0, *order) if axis in kept)
        metadata = replace(volume, values=make_placeholder_array(volume.values.shape, volume.values.dtype))
        return cls(metadata, "".join(letters[axis] for axis in kept), tuple(shape[kept].tolist()), kept_order, options)

    def orient_viewer(self, viewer: Any) -> None:
        """Put the layout's displayed axes on screen, and fit the view to the layers."""
        offset = viewer.dims.ndim - len(self.order)
        viewer.dims.order = (*range(offset), *(offset + axis for axis in self.order))
        viewer.reset_view()


def read_image_layers(row: Row, axes: str | None = None) -> tuple[Layout, list[LayerData]]:
    """Read the row's image and further modalities as the commands do, as one layer per channel or RGB image."""
    with open_stack(row, axes) as stack:
        volumes = [source.read_volume() for source in stack.sources]
    layout, layers = Layout.from_volume(volumes[0]), []
    for name, volume in zip([row.id, *(f"{row.id} {modality}" for modality in row.modalities)], volumes):
        channel_count = volume.values.shape[1]
        if volume.is_rgb and channel_count == 3:
            colors = np.moveaxis(volume.values, 1, -1).reshape(*layout.shape, 3)
            layers.append((colors, layout.layer_options | {"name": name, "rgb": True}))
            continue
        channel_names = volume.header.channel_names or range(1, channel_count + 1)
        for channel, channel_name, colormap in zip(range(channel_count), channel_names, cycle(_CHANNEL_COLORMAPS)):
            options = layout.layer_options | {"name": name, "rgb": False, "visible": volume is volumes[0]}
            if channel_count > 1:
                options |= {"name": f"{name} {channel_name}", "colormap": colormap, "blending": "additive"}
            layers.append((volume.values[:, channel].reshape(layout.shape), options))
    return layout, layers


def create_colormap(legend: LabelLegend, values: Iterable[int] = ()) -> DirectLabelColormap:
    """Return the colours that reports use for the labels of `legend` and for `values`."""
    colors = {value: legend.get_hex_color(value) for value in {*_PAINTABLE_VALUES, *legend.values, *values} - {0}}
    return DirectLabelColormap(color_dict=colors | {0: "transparent", None: "white"})


def create_features(legend: LabelLegend) -> dict[str, list]:
    """Return the table from which napari shows the name of the label under the cursor."""
    return {"index": [0, *legend.names], "name": ["", *legend.names.values()]}


def remove_layers(viewer: Any, layers: Iterable[Layer]) -> None:
    """Remove those of `layers` that the user has not removed."""
    if present := [layer for layer in layers if layer in viewer.layers]:
        with viewer.layers.batched_update():  # napari otherwise collects garbage once per layer
            for layer in present:
                viewer.layers.remove(layer)


def activate_gl_context() -> None:
    """Make the canvas's OpenGL context current. Call it before any layer is removed.

    napari deletes a removed layer's shaders in whichever context is current, which may be the one in which Qt composes
    the window. Mesa 22 can then crash in the canvas's next draw.
    """
    if canvas := gloo.get_current_canvas():
        canvas.set_current()
