"""The Review widget: step through a run, correct its labels, accept or reject them, and add cases to the atlases."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import napari
import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtGui import QHideEvent
from qtpy.QtWidgets import QFileDialog, QTreeWidget, QTreeWidgetItem, QVBoxLayout, QWidget

from fusion_engine.io.tables import parse_number
from fusion_engine.jobs import review
from fusion_engine.jobs.batch.summary import ACCEPTED, REJECTED
from fusion_engine.viewer import display
from fusion_engine.viewer.controls import call_on_quit, create_button, create_label, create_row, create_swatch
from fusion_engine.viewer.review_case import CaseLabels, LoadedCase, load_case
from fusion_engine.viewer.tasks import TaskRunner

_VALUE_ROLE = Qt.ItemDataRole.UserRole
_UNCERTAINTY = "Uncertainty"
_UNCERTAINTY_OPTIONS = {"name": _UNCERTAINTY, "colormap": "inferno", "blending": "additive", "rgb": False}
_UNCERTAINTY_OPTIONS["contrast_limits"] = 0, 0.5  # two labels tie at 0.5
_TOOL_SETTINGS = ("mode", "brush_size", "opacity", "contour", "preserve_labels")  # kept from case to case


class ReviewWidget(QWidget):
    """Edits are saved before any other case is shown, and when the widget or the labels layer is closed."""

    def __init__(self, viewer: napari.Viewer) -> None:
        super().__init__()
        self._viewer = viewer
        self._directory = Path()
        self._cases: list[review.Case] = []  # in the order in which the run was opened
        self._index = 0
        self._layers: list[display.Layer] = []
        self._labels: CaseLabels | None = None
        self.labels_layer: display.Layer = None

        self.runner, self.message_label = TaskRunner(), create_label()
        self.case_table = _create_table("Case", "Status", "Dice", "Review")
        self.case_table.headerItem().setToolTip(2, "The predicted Dice")
        self.case_table.currentItemChanged.connect(self._show_selected_case)
        self.structure_table = _create_table("Label", "Status", "mL")
        self.structure_table.itemClicked.connect(lambda item: self.select_label(item.data(0, _VALUE_ROLE)))
        self.open_button = create_button("Open run…", self._choose_run, "The --out directory of segment or predict")
        self.previous_button = create_button("Previous", lambda: self.show_case(self._index - 1))
        self.next_button = create_button("Next", lambda: self.show_case(self._index + 1))
        self.accept_button = create_button("Accept", lambda: self.set_decision(ACCEPTED))
        self.reject_button = create_button("Reject", lambda: self.set_decision(REJECTED))
        self.save_button = create_button("Save edits", self.save_edits, "Edits are also saved when you leave the case")
        self.add_button = create_button("Add accepted cases to atlases…", self._choose_manifest)

        layout = QVBoxLayout(self)
        layout.addWidget(self.open_button)
        layout.addWidget(self.case_table, stretch=2)
        layout.addWidget(self.message_label)
        layout.addWidget(self.structure_table, stretch=1)
        layout.addLayout(create_row(self.previous_button, self.save_button, self.next_button))
        layout.addLayout(create_row(self.reject_button, self.accept_button))
        layout.addWidget(self.add_button)
        layout.addWidget(self.runner)

        self.runner.busy_changed.connect(self._update_controls)
        viewer.layers.events.removed.connect(self._save_removed_layer)
        viewer.layers.events.removing.connect(display.activate_gl_context)
        call_on_quit(self._save_now)
        self._update_controls()

    def open_run(self, directory: str | Path) -> None:
        """List the cases of the run in `directory`, suspect ones first, and show the first that has no decision."""
        path = Path(directory).absolute()

        def load_run() -> tuple[list[review.Case], int, LoadedCase]:
            cases = review.list_cases(path)
            index = next((index for index, case in enumerate(cases) if not case.review), 0)
            return cases, index, load_case(path, cases[index])

        def show_run(result: tuple[list[review.Case], int, LoadedCase]) -> str:
            self._replace_layers(result[2])
            self._directory, self._cases, self._index = path, *result[:2]
            return self._describe_progress()

        self._start_task("Opening the run", load_run, show_run)

    def show_case(self, index: int, decision: str | None = None) -> None:
        """Save the current case with any `decision`, and show the case at `index`, if there is one."""
        directory, current = self._directory, self._cases[self._index]
        case = self._cases[index] if index != self._index and 0 <= index < len(self._cases) else None

        def load_next() -> tuple[list[review.Case], LoadedCase | None]:
            if decision is not None:
                review.set_reviews(directory, {current.row.id: decision})
            return review.list_cases(directory), load_case(directory, case) if case else None

        def show_next(result: tuple[list[review.Case], LoadedCase | None]) -> str:
            updated = {case.row.id: case for case in result[0]}
            self._cases = [updated.get(case.row.id, case) for case in self._cases]
            if result[1]:
                self._replace_layers(result[1])
                self._index = index
            return self._describe_progress()

        self._start_task(f"Opening {case.row.id}" if case else "Saving", load_next, show_next)

    def set_decision(self, decision: str) -> None:
        self.show_case(self._index + 1, decision)

    def save_edits(self) -> None:
        self.show_case(self._index)

    def add_to_atlases(self, manifest: str | Path) -> None:
        directory = self._directory
        self._start_task(
            "Adding the accepted cases",
            lambda: review.add_to_atlases(directory, Path(manifest)),
            lambda case_ids: f"{manifest} now lists {len(case_ids)} accepted case(s)",
        )

    def select_label(self, value: int) -> None:
        """Make `value` the label to paint, and move to the slice in which it is largest."""
        layer, labels = self.labels_layer, self._labels
        if not labels:
            return
        layer.selected_label, self._viewer.layers.selection.active = value, layer
        dims = self._viewer.dims
        offset = dims.ndim - layer.ndim
        displayed = tuple(axis - offset for axis in dims.displayed if axis >= offset)
        areas = np.sum(np.asarray(layer.data) == value, axis=displayed, keepdims=True)
        if areas.any():
            point = layer.data_to_world(np.unravel_index(areas.argmax(), areas.shape))
            sliders = [axis for axis in dims.not_displayed if axis >= offset]
            dims.set_point(sliders, [point[axis - offset] for axis in sliders])

    def hideEvent(self, event: QHideEvent) -> None:
        self._save_now()
        super().hideEvent(event)

    def _start_task(self, description: str, work: Callable[[], Any], on_success: Callable[[Any], str]) -> None:
        """Save the edits and call `work`, on the worker thread. A failure to save leaves the case on screen."""
        labels = self._labels
        values = self.labels_layer.data if labels else None

        def save_and_work() -> Any:
            if labels:
                labels.save_edits(np.asarray(values))
            return work()

        def show_result(result: Any) -> str:
            status = on_success(result)
            self._update_controls()
            return status

        self.runner.start_task(description, save_and_work, show_result)

    def _save_layer(self) -> None:
        if self._labels:
            self._labels.save_edits(np.asarray(self.labels_layer.data))

    def _save_now(self) -> None:
        with self.runner.report_errors():
            self._save_layer()

    def _save_removed_layer(self, event: Any) -> None:
        if self._labels and event.value == self.labels_layer:
            with self.runner.report_errors():
                self._save_layer()
                self._labels = None

    def _replace_layers(self, loaded: LoadedCase) -> None:
        self._save_layer()  # for strokes that were painted while `loaded` was read
        tool_settings = {name: getattr(self.labels_layer, name) for name in _TOOL_SETTINGS} if self._labels else {}
        shows_uncertainty = any(layer.name == _UNCERTAINTY and layer.visible for layer in self._layers)
        self._labels = None
        display.remove_layers(self._viewer, self._layers)
        self._add_layers(loaded, shows_uncertainty)
        if loaded.layout:
            loaded.layout.orient_viewer(self._viewer)
        self.message_label.setText("\n".join(dict.fromkeys(filter(None, [loaded.case.message, loaded.error]))))
        self._fill_structure_table(loaded)
        for name, value in tool_settings.items() if loaded.labels else ():
            setattr(self.labels_layer, name, value)

    def _add_layers(self, loaded: LoadedCase, shows_uncertainty: bool) -> None:
        viewer, layout, labels = self._viewer, loaded.layout, loaded.labels
        self._layers = [viewer.add_image(values, **options) for values, options in loaded.images]
        if layout and loaded.uncertainty is not None:
            options = _UNCERTAINTY_OPTIONS | layout.layer_options
            self._layers.append(viewer.add_image(loaded.uncertainty, visible=shows_uncertainty, **options))
        self.labels_layer = None
        if labels:
            self.labels_layer = viewer.add_labels(
                labels.saved_values.copy(),
                name=f"{loaded.case.row.id} labels",
                colormap=display.create_colormap(labels.legend, labels.label_values),
                features=display.create_features(labels.legend),
                opacity=0.4,
                **labels.layout.layer_options,
            )
            self._layers.append(self.labels_layer)
            self._labels = labels

    def _fill_structure_table(self, loaded: LoadedCase) -> None:
        """List the case's labels, suspect ones first, and select the first."""
        self.structure_table.clear()
        if not (labels := loaded.labels):
            return
        structures = {parse_number(row.get("label")): row for row in loaded.case.structures}
        values = sorted(labels.label_values, key=lambda value: structures.get(value, {}).get("status") in ("ok", None))
        for value in values:
            row, name = structures.get(value, {}), labels.legend.names.get(value, "")
            volume = f"{parse_number(row['volume_ml']):.3g}" if row.get("volume_ml") else ""
            item = QTreeWidgetItem(self.structure_table, [f"{value} {name}".strip(), row.get("status", ""), volume])
            item.setIcon(0, create_swatch(labels.legend.get_color(value)))
            item.setData(0, _VALUE_ROLE, value)
        _fit_columns(self.structure_table)
        if values:
            self.select_label(values[0])

    def _update_controls(self) -> None:
        is_idle = not self.runner.is_busy
        has_case = is_idle and bool(self._cases)
        self.open_button.setEnabled(is_idle)
        self.previous_button.setEnabled(has_case and self._index > 0)
        self.next_button.setEnabled(has_case and self._index < len(self._cases) - 1)
        self.reject_button.setEnabled(has_case)
        self.accept_button.setEnabled(has_case and bool(self._labels))
        self.save_button.setEnabled(has_case and bool(self._labels))
        self.add_button.setEnabled(has_case and any(case.review == ACCEPTED for case in self._cases))
        if is_idle:
            self._fill_case_table()

    def _fill_case_table(self) -> None:
        table = self.case_table
        table.blockSignals(True)
        while table.topLevelItemCount() > len(self._cases):
            table.takeTopLevelItem(len(self._cases))
        for index, case in enumerate(self._cases):
            item = table.topLevelItem(index) or QTreeWidgetItem(table)
            dice = "" if case.predicted_dice is None else f"{case.predicted_dice:.2f}"
            state = ", ".join(filter(None, [case.review, "edited" * case.is_edited]))
            for column, text in enumerate([case.row.id, case.status, dice, state]):
                item.setText(column, text)
            if index == self._index:
                table.setCurrentItem(item)
        table.blockSignals(False)
        _fit_columns(table)

    def _describe_progress(self) -> str:
        reviewed_count = sum(bool(case.review) for case in self._cases)
        return f"Case {self._index + 1} of {len(self._cases)}; {reviewed_count} reviewed"

    def _show_selected_case(self, item: QTreeWidgetItem | None) -> None:
        if item and not self.runner.is_busy:  # a new task would cancel one that writes a decision
            self.show_case(self.case_table.indexOfTopLevelItem(item))

    def _choose_run(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "The output directory of a run"):
            self.open_run(directory)

    def _choose_manifest(self) -> None:
        path, _ = QFileDialog.getSaveFileName(
            self,
            "The manifest to append to, or a new one",
            str(self._directory.parent / "corrected_atlases.csv"),
            "Manifests (*.csv)",
            options=QFileDialog.Option.DontConfirmOverwrite,
        )
        if path:
            self.add_to_atlases(path)


def _create_table(*columns: str) -> QTreeWidget:
    table = QTreeWidget()
    table.setRootIsDecorated(False)
    table.setHeaderLabels(columns)
    return table


def _fit_columns(table: QTreeWidget) -> None:
    for column in range(table.columnCount()):
        table.resizeColumnToContents(column)
