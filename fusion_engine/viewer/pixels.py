"""The Pixels widget: paint classes, see the prediction refresh, train fully, and apply the model."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import napari
from qtpy.QtCore import QTimer
from qtpy.QtGui import QHideEvent
from qtpy.QtWidgets import (
    QAbstractItemView,
    QCheckBox,
    QComboBox,
    QFileDialog,
    QLabel,
    QLineEdit,
    QListWidget,
    QVBoxLayout,
    QWidget,
)

from fusion_engine.io.manifest import Row
from fusion_engine.io.overwrite import InputFiles
from fusion_engine.io.registry import find_image_path, strip_extension
from fusion_engine.runtime.errors import UsageError
from fusion_engine.viewer import display, stroke_files
from fusion_engine.viewer.annotation import METADATA_KEY, Annotation
from fusion_engine.viewer.class_list import ClassList
from fusion_engine.viewer.controls import add_tooltip, call_on_quit, create_button, create_row
from fusion_engine.viewer.learning import LivePreview, TrainedModel, train_model
from fusion_engine.viewer.session import Session
from fusion_engine.viewer.tasks import TaskRunner

_PRESETS = ("fast", "default", "accurate")
_PREVIEW_DELAY_MS = 10  # joins the several events of one stroke or slider step
_MAX_AUTOMATIC_VOXELS = 2**25  # Train also segments an image up to this size


class PixelsWidget(QWidget):
    """The preview and the full training have a worker thread each, so painting goes on during training."""

    def __init__(self, viewer: napari.Viewer) -> None:
        super().__init__()
        self._viewer, self._live_preview = viewer, LivePreview()
        self._listed_layers: list[display.Layer] = []
        self._previewed_view: object = None
        self.session = Session(viewer, self)
        self.model: TrainedModel | None = None
        self.preview_runner = TaskRunner(has_progress_bar=False)  # a bar would move the controls after each stroke
        self.runner = TaskRunner()
        self._create_controls()
        self.class_list.set_names(dict(self.session.legend.names))

        self._preview_timer = QTimer(self, singleShot=True, interval=_PREVIEW_DELAY_MS)
        self._preview_timer.timeout.connect(self._start_preview)
        self._list_timer = QTimer(self, singleShot=True, interval=0)  # layers must not change inside their events
        self._list_timer.timeout.connect(self._list_images)
        self.session.changed.connect(self._preview_timer.start)
        self.session.backup_failed.connect(self._show_backup_error)
        self.class_list.itemChanged.connect(lambda: self.session.set_legend(self.class_list.get_legend()))
        self.class_list.itemClicked.connect(lambda item: self.select_class(self.class_list.row(item) + 1))
        self.image_list.itemSelectionChanged.connect(self._select_listed_images)
        self.axes_edit.editingFinished.connect(lambda: self.set_axes(self.axes_edit.text()))
        self.preview_checkbox.toggled.connect(self._toggle_preview)
        self.uncertainty_checkbox.toggled.connect(self._update_visibility)
        self.runner.busy_changed.connect(self._update_buttons)
        for emitter in (viewer.layers.events.inserted, viewer.layers.events.removed):
            emitter.connect(self._schedule_listing)
        for emitter in (viewer.dims.events.point, viewer.dims.events.order, viewer.scene.camera.events.center):
            emitter.connect(self._follow_view)
        viewer.layers.events.removing.connect(display.activate_gl_context)
        call_on_quit(self.session.back_up_strokes)
        self._list_timer.start()

    @property
    def is_busy(self) -> bool:
        is_scheduled = self._preview_timer.isActive() or self._list_timer.isActive()
        return is_scheduled or self.preview_runner.is_busy or self.runner.is_busy

    def open_image(self, path: str | Path) -> None:
        """Read a file or a directory of slices as `predict` does, and select it."""
        path = Path(path).absolute()

        def show_image(result: tuple[display.Layout, list[display.LayerData]]) -> None:
            layout, layer_data = result
            layers = [
                self._viewer.add_image(values, metadata={METADATA_KEY: {"path": path, "axes": layout.axes}}, **options)
                for values, options in layer_data
            ]
            self._select_layers(layers)
            self._viewer.dims.order = range(self._viewer.dims.ndim)
            self._viewer.reset_view()

        row = Row(strip_extension(path), path)
        self.runner.start_task(f"Opening {path.name}", lambda: display.read_image_layers(row), show_image)

    def select_image(self, *layers: display.Layer) -> None:
        """Paint on the image whose channels are `layers`."""
        with self.runner.report_errors():
            self._select_layers(layers)

    def set_axes(self, axes: str) -> None:
        if (annotation := self.session.current) and (axes := axes.strip().upper()) != annotation.axes:
            with self.runner.report_errors():
                annotation.set_axes(axes)
                self.runner.show_status("")
                self._preview_timer.start()
            self.axes_edit.setText(annotation.axes)

    def select_class(self, value: int) -> None:
        """Make the brush paint the class `value`."""
        self.class_list.extend_to(value)
        self.class_list.setCurrentRow(value - 1)
        if not self.session.current:
            self._select_listed_images()
        with self.runner.report_errors():
            layer = self.session.get_current().strokes_layer
            layer.visible, self._viewer.layers.selection.active = True, layer
            layer.selected_label, layer.mode = value, "paint"

    def save_strokes(self, path: str | Path) -> None:
        with self.runner.report_errors():
            self._check_output(path := Path(path))
            strokes = self.session.get_current().get_strokes()
            self.runner.start_task(
                "Saving the strokes", lambda: stroke_files.write_strokes(path, strokes), lambda _: f"Saved {path}"
            )

    def load_strokes(self, path: str | Path) -> None:
        """Add the strokes in a label file. Pixels that are already painted keep their class."""

        def show_strokes(strokes: Any) -> str:
            annotation.add_strokes(strokes)
            self.class_list.extend_to(int(strokes.max()))
            return f"Loaded {path}"

        with self.runner.report_errors():
            annotation = self.session.get_current()
            shape = annotation.get_strokes().shape
            self.runner.start_task("Loading", lambda: stroke_files.read_strokes(Path(path), shape), show_strokes)

    def train(self) -> None:
        """Train on the strokes of all images, and segment the current one unless it is large."""
        if (annotation := self.session.current) and annotation.get_strokes().size <= _MAX_AUTOMATIC_VOXELS:
            self.segment_image()
        else:
            self._use_model(lambda _: None, lambda _: "The model is trained")

    def segment_image(self) -> None:
        def show_labels(labels: Any) -> str:
            self.preview_checkbox.setChecked(False)  # it would cover the result
            return f"Added {annotation.add_segmentation(labels, self.session.legend).name}"

        with self.runner.report_errors():
            annotation = self.session.get_current()
            image = annotation.to_painted_image()
            self._use_model(lambda model: model.segment_image(image), show_labels)

    def save_model(self, path: str | Path) -> None:
        legend = self.session.legend
        with self.runner.report_errors():
            self._check_output(path := Path(path))
            self._use_model(lambda model: model.save(path, legend), lambda _: f"Saved {path}")

    def run_on_directory(self, directory: str | Path, output_directory: str | Path) -> None:
        legend, inputs, outputs = self.session.legend, Path(directory), Path(output_directory)

        def describe_summary(summary: list[dict[str, Any]]) -> str:
            counts = Counter(row["status"] for row in summary)
            totals = ", ".join(f"{counts[status]} {status}" for status in ("ok", "suspect", "failed"))
            return f"{totals}; see {outputs / 'summary.csv'}"

        with self.runner.report_errors():
            if inputs.resolve() == outputs.resolve():
                raise UsageError(f"{outputs}: holds the images; choose another directory for the results")
            self._use_model(lambda model: model.segment_directory(inputs, outputs, legend), describe_summary)

    def hideEvent(self, event: QHideEvent) -> None:
        self.session.back_up_strokes()
        super().hideEvent(event)

    def _create_controls(self) -> None:
        self.image_list = add_tooltip(QListWidget(), "Select several layers to use them as the channels of one image")
        self.image_list.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        self.axes_edit = add_tooltip(QLineEdit(), "One letter per axis of the layer: T (time), Z, C (channel), Y and X")
        self.class_list = ClassList()
        self.preview_checkbox = QCheckBox("Live preview")
        self.preview_checkbox.setChecked(True)
        self.uncertainty_checkbox = add_tooltip(QCheckBox("Uncertainty"), "Paint where it is cyan")
        self.preset_box = add_tooltip(QComboBox(), "The training effort")
        self.preset_box.addItems(_PRESETS)
        self.preset_box.setCurrentText("default")
        self._task_buttons = buttons = {
            text: create_button(text, action)
            for text, action in {
                "Open image…": self._choose_image,
                "Load strokes…": self._choose_strokes,
                "Save strokes…": lambda: self._choose_output("strokes.tif", self.save_strokes),
                "Train": self.train,
                "Segment image": self.segment_image,
                "Save model…": lambda: self._choose_output("pixels.model", self.save_model),
                "Run on directory…": self._choose_directories,
            }.items()
        }
        layout = QVBoxLayout(self)
        layout.addLayout(create_row(QLabel("<b>1. Image</b>"), buttons["Open image…"]))
        layout.addWidget(self.image_list)
        layout.addLayout(create_row(QLabel("Axes"), self.axes_edit))
        add_button = create_button("Add class", lambda: self.select_class(self.class_list.count() + 1))
        layout.addLayout(create_row(QLabel("<b>2. Paint</b>"), add_button))
        layout.addWidget(self.class_list)
        layout.addLayout(create_row(buttons["Load strokes…"], buttons["Save strokes…"]))
        layout.addLayout(create_row(self.preview_checkbox, self.uncertainty_checkbox))
        layout.addWidget(self.preview_runner)
        layout.addLayout(create_row(QLabel("<b>3. Train fully</b>"), self.preset_box))
        layout.addLayout(create_row(buttons["Train"], buttons["Segment image"]))
        layout.addLayout(create_row(buttons["Save model…"], buttons["Run on directory…"]))
        layout.addWidget(self.runner)

    def _use_model(self, work: Callable[[TrainedModel], Any], on_success: Callable[[Any], str]) -> None:
        """Call `work` with a model of the present strokes, which is trained first unless the last one is."""

        def train_and_work() -> Any:
            self.model = model = train_model(images, preset, self.model)  # kept even if `work` is cancelled
            return work(model)

        with self.runner.report_errors():
            images, preset = self.session.list_painted_images(), self.preset_box.currentText()
            self.runner.start_task("Training", train_and_work, on_success)

    def _check_output(self, path: Path) -> None:
        InputFiles(image.path for image in self.session.list_painted_images() if image.path).check_output(path)

    def _start_preview(self) -> None:
        annotation = self.session.current
        self._previewed_view = view = annotation and annotation.get_view()
        if not (annotation and self.preview_checkbox.isChecked()):
            self.preview_runner.cancel_task()
            self.preview_runner.show_status("")
        elif not view:
            self.preview_runner.show_status("The preview needs a YX plane of the image in view")
        else:
            with self.preview_runner.report_errors():
                images = self.session.list_painted_images()
                self.preview_runner.start_task(
                    "Updating the preview",
                    lambda: self._live_preview.predict_view(images, *view),
                    lambda maps: self._show_preview(annotation, view, maps),
                )

    def _show_preview(self, annotation: Annotation, view: Any, maps: Any) -> str:
        if maps is None or annotation is not self.session.current:
            annotation.remove_preview()
            return "Click a class and paint it. The preview needs two classes."
        annotation.ensure_preview_layers()
        self._update_visibility()
        annotation.show_preview(view[0], view[1], maps)
        self.class_list.extend_to(int(maps[0].max()))
        return "The preview is up to date"

    def _toggle_preview(self) -> None:
        self._update_visibility()
        self._preview_timer.start()

    def _update_visibility(self) -> None:
        if (annotation := self.session.current) and annotation.prediction_layer is not None:
            annotation.prediction_layer.visible = is_on = self.preview_checkbox.isChecked()
            annotation.uncertainty_layer.visible = is_on and self.uncertainty_checkbox.isChecked()

    def _follow_view(self) -> None:
        if self.session.current and self.session.current.get_view() != self._previewed_view:
            self._preview_timer.start()

    def _schedule_listing(self) -> None:
        self._list_timer.start()

    def _list_images(self) -> None:
        """List the viewer's images, and select the active or the last one if there are no strokes yet."""
        self._listed_layers = layers = self.session.list_image_layers()
        if layers and not self.session.current and self.isVisible():
            active = self._viewer.layers.selection.active
            adopted = self.session.annotations[-1].image_layers if self.session.annotations else None
            self.select_image(*(adopted or [active if active in layers else layers[-1]]))
        selected = self.session.current.image_layers if self.session.current else []
        self.image_list.blockSignals(True)
        if [self.image_list.item(row).text() for row in range(self.image_list.count())] != [x.name for x in layers]:
            self.image_list.clear()
            self.image_list.addItems([layer.name for layer in layers])
        for row, layer in enumerate(layers):
            self.image_list.item(row).setSelected(layer in selected)
        self.image_list.blockSignals(False)

    def _select_listed_images(self) -> None:
        rows = sorted(map(self.image_list.row, self.image_list.selectedItems()))
        if rows:
            self.select_image(*(self._listed_layers[row] for row in rows))

    def _select_layers(self, layers: Sequence[display.Layer]) -> None:
        self._list_timer.start()
        annotation = self.session.select_image(layers)
        annotation.strokes_layer.selected_label = max(self.class_list.currentRow(), 0) + 1
        self.axes_edit.setText(annotation.axes)

    def _update_buttons(self, is_busy: bool) -> None:
        for button in self._task_buttons.values():
            button.setEnabled(not is_busy)

    def _show_backup_error(self, message: str) -> None:
        self.runner.show_status(message, is_error=True)

    def _choose_image(self) -> None:
        if name := QFileDialog.getOpenFileName(self, "An image, or any file of a DICOM series or an OME-Zarr")[0]:
            with self.runner.report_errors():
                self.open_image(find_image_path(Path(name)))

    def _choose_strokes(self) -> None:
        backups = stroke_files.get_backup_directory()
        if name := QFileDialog.getOpenFileName(self, "Strokes, or their backup", str(backups) * backups.exists())[0]:
            self.load_strokes(name)

    def _choose_output(self, suffix: str, save: Callable[[str], None]) -> None:
        default = f"{self.session.current.name}_{suffix}" if self.session.current else suffix
        if name := QFileDialog.getSaveFileName(self, "Save as", default, f"*{Path(suffix).suffix}")[0]:
            save(name)

    def _choose_directories(self) -> None:
        directory = QFileDialog.getExistingDirectory(self, "The directory of the images")
        if directory and (outputs := QFileDialog.getExistingDirectory(self, "A directory for the results")):
            self.run_on_directory(directory, outputs)
