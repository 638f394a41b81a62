"""Small Qt controls that both widgets use."""

from collections.abc import Callable

from qtpy.QtCore import QCoreApplication, Qt
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QHBoxLayout, QLabel, QPushButton, QSizePolicy, QWidget

from fusion_engine.core.label_legend import Color

_SWATCH_PIXELS = 14


def add_tooltip[Widget: QWidget](widget: Widget, text: str) -> Widget:
    widget.setToolTip(text)
    return widget


def call_on_quit(slot: Callable[[], object]) -> None:
    if application := QCoreApplication.instance():
        application.aboutToQuit.connect(slot)


def create_button(text: str, on_click: Callable[[], object], tooltip: str = "") -> QPushButton:
    button = add_tooltip(QPushButton(text), tooltip)
    button.clicked.connect(lambda: on_click())  # without Qt's `checked` argument
    return button


def create_label(text: str = "") -> QLabel:
    """Create a wrapping label that shows markup in file and label names literally, and never widens its dock."""
    label = QLabel(text, wordWrap=True, textFormat=Qt.TextFormat.PlainText)
    label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    policy = label.sizePolicy()
    policy.setHorizontalPolicy(QSizePolicy.Policy.Ignored)
    label.setSizePolicy(policy)
    return label


def create_row(*widgets: QWidget) -> QHBoxLayout:
    layout = QHBoxLayout()
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def create_swatch(color: Color) -> QIcon:
    pixmap = QPixmap(_SWATCH_PIXELS, _SWATCH_PIXELS)
    pixmap.fill(QColor(*color))
    icon = QIcon(pixmap)
    icon.addPixmap(pixmap, QIcon.Mode.Selected)  # Qt would tint it
    return icon
