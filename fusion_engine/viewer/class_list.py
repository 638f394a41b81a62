"""The list of the classes that the user paints, with their names and colours."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QListWidget, QListWidgetItem

from fusion_engine.core.label_legend import LabelLegend, get_default_color
from fusion_engine.viewer.controls import create_swatch
from fusion_engine.viewer.stroke_files import MAX_CLASS

_INITIAL_COUNT = 2


class ClassList(QListWidget):
    """Row `n` is the class with the label value `n + 1`. A double click renames it."""

    def __init__(self) -> None:
        super().__init__()
        self.setToolTip("Click a class to paint it. Double-click it to rename it.")
        self.extend_to(_INITIAL_COUNT)

    def extend_to(self, count: int) -> None:
        for value in range(self.count() + 1, min(count, MAX_CLASS) + 1):
            item = QListWidgetItem(create_swatch(get_default_color(value)), LabelLegend().get_name(value))
            item.setFlags(item.flags() | Qt.ItemFlag.ItemIsEditable)
            self.addItem(item)

    def get_legend(self) -> LabelLegend:
        """Return the names that the user gave."""
        names = {row + 1: self.item(row).text().strip() for row in range(self.count())}
        return LabelLegend({value: name for value, name in names.items() if name not in ("", f"label {value}")})

    def set_names(self, names: dict[int, str]) -> None:
        self.extend_to(max(names, default=0))
        for value, name in names.items():
            self.item(value - 1).setText(name)
