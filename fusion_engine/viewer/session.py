"""The images that the Pixels widget has strokes for, kept consistent with the viewer's layers."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from napari.layers import Image
from qtpy.QtCore import QObject, QTimer, Signal

from fusion_engine.core.label_legend import LabelLegend
from fusion_engine.runtime.errors import UsageError
from fusion_engine.viewer import display
from fusion_engine.viewer.annotation import METADATA_KEY, Annotation, get_metadata, get_shape, guess_axes
from fusion_engine.viewer.display import Layer
from fusion_engine.viewer.painted_image import PaintedImage

_BACKUP_DELAY_MS = 5000


class Session(QObject):
    """Owns the annotations, of which `current` is in view, and backs up their strokes."""

    changed = Signal()  # the strokes or the pixels of an annotation
    backup_failed = Signal(str)

    def __init__(self, viewer: Any, parent: QObject) -> None:
        super().__init__(parent)
        self._viewer = viewer
        self.annotations: list[Annotation] = []
        self.current: Annotation | None = None
        self.legend = LabelLegend()
        self._backup_executor = ThreadPoolExecutor(1, "fusion-engine-backup")  # Python waits for it on exit
        self._backup_timer = QTimer(self, singleShot=True, interval=_BACKUP_DELAY_MS)
        self._backup_timer.timeout.connect(self.back_up_strokes)
        self._adopt_strokes()
        viewer.layers.events.removed.connect(self._forget_layer)

    def list_image_layers(self) -> list[Layer]:
        layers = self._viewer.layers
        return [layer for layer in layers if isinstance(layer, Image) and not get_metadata(layer).get("is_preview")]

    def select_image(self, layers: Sequence[Layer]) -> Annotation:
        """Show the image whose channels are `layers`, with the strokes of any of them, and hide the other images."""
        if other := next((layer for layer in layers if get_shape(layer) != get_shape(layers[0])), None):
            raise UsageError(f"{other.name} and {layers[0].name} differ in shape; channels must have one shape")
        sharing = [item for item in self.annotations if any(layer in item.image_layers for layer in layers)]
        if annotation := max(sharing, key=lambda item: item.get_strokes().any(), default=None):
            annotation.set_image_layers(layers)
        else:
            self._add_annotation(annotation := Annotation(self._viewer, layers, guess_axes(layers[0])))
        self._watch_images(annotation)
        self.current = annotation
        for item in [item for item in self.annotations if item is not annotation]:
            item.remove_preview()
            for layer in (*item.image_layers, item.strokes_layer):
                layer.visible = False
            if item in sharing and not item.get_strokes().any():
                display.remove_layers(self._viewer, [item.strokes_layer])
        for layer in (*layers, annotation.strokes_layer):
            layer.visible = True
        self._viewer.layers.selection.active = annotation.strokes_layer
        self.changed.emit()
        return annotation

    def get_current(self) -> Annotation:
        if not self.current:
            raise UsageError("select an image first")
        return self.current

    def list_painted_images(self) -> list[PaintedImage]:
        """Return the arrays of all annotations, the current one first."""
        current = self.get_current()
        return [item.to_painted_image() for item in sorted(self.annotations, key=lambda item: item is not current)]

    def set_legend(self, legend: LabelLegend) -> None:
        self.legend = legend
        for annotation in self.annotations:
            annotation.strokes_layer.features = display.create_features(legend)
            annotation.strokes_layer.metadata[METADATA_KEY]["names"] = dict(legend.names)

    def back_up_strokes(self) -> None:
        for annotation in self.annotations:
            if annotation.has_new_strokes:
                annotation.has_new_strokes = False
                future = self._backup_executor.submit(annotation.backup.write, annotation.get_strokes())
                future.add_done_callback(self._report_backup)

    def _adopt_strokes(self) -> None:
        """Take over the strokes layers of an earlier Pixels widget in this viewer."""
        images = {layer.unique_id: layer for layer in self.list_image_layers()}
        for layer in list(self._viewer.layers):
            if (stored := get_metadata(layer)).get("is_preview"):
                self._viewer.layers.remove(layer)
            if channels := [images[key] for key in stored.get("image_ids", ()) if key in images]:
                self.legend = LabelLegend(stored.get("names", {}))
                self._add_annotation(Annotation(self._viewer, channels, stored["axes"], layer))

    def _add_annotation(self, annotation: Annotation) -> None:
        self.annotations.append(annotation)
        layer = annotation.strokes_layer
        layer.colormap = display.create_colormap(self.legend)
        self.set_legend(self.legend)
        # Undo and redo emit `set_data` only, which moving a slider emits too.
        for emitter in (layer.events.paint, layer.events.set_data):
            emitter.connect(self._note_strokes)

    def _watch_images(self, annotation: Annotation) -> None:
        for layer in annotation.image_layers:
            layer.events.data.connect(self._note_pixels)

    def _note_strokes(self, event: Any) -> None:
        for annotation in self.annotations:
            annotation.has_new_strokes |= annotation.strokes_layer == event.source
        if not self._backup_timer.isActive():
            self._backup_timer.start()
        self.changed.emit()

    def _note_pixels(self, event: Any) -> None:
        for annotation in self.annotations:
            annotation.data_version += event.source in annotation.image_layers
        self.changed.emit()

    def _forget_layer(self, event: Any) -> None:
        """Stop training on an image whose strokes or channels were removed. Strokes that are not empty stay."""
        for annotation in list(self.annotations):
            if event.value == annotation.strokes_layer or [event.value] == annotation.image_layers:
                self.back_up_strokes()
                self.annotations.remove(annotation)
                self.current = None if annotation is self.current else self.current
                QTimer.singleShot(0, self, lambda item=annotation: self._remove_leftovers(item))
            elif event.value in annotation.image_layers:
                annotation.set_image_layers([layer for layer in annotation.image_layers if layer != event.value])
            else:
                continue
            self.changed.emit()

    def _remove_leftovers(self, annotation: Annotation) -> None:
        annotation.remove_preview()
        if not annotation.get_strokes().any():
            display.remove_layers(self._viewer, [annotation.strokes_layer])

    def _report_backup(self, future: Future) -> None:
        if error := future.exception():
            self.backup_failed.emit(f"the strokes were not backed up: {error}")
