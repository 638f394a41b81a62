"""Run work off the GUI thread, and show its progress, warnings and errors."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from qtpy.QtCore import Qt, QTimer, Signal
from qtpy.QtWidgets import QGridLayout, QProgressBar, QWidget

from fusion_engine.runtime.errors import Cancelled, FusionEngineError, format_memory_error
from fusion_engine.runtime.log import deduplicate_logs
from fusion_engine.runtime.pool import check_cancelled, use_cancel_event, use_thread_budget
from fusion_engine.runtime.progress import ProgressCallback, use_progress_display
from fusion_engine.viewer.controls import call_on_quit, create_button, create_label

_PROGRESS_INTERVAL_MS = 200  # also the delay before the bar appears, so that short tasks do not flicker
_MAX_WARNINGS = 3  # shown below a task's result; the log has all

_current_task: ContextVar["_Task | None"] = ContextVar("current_task", default=None)


@dataclass(eq=False)
class _Progress:
    description: str
    total: int
    completed: int = 0


class _Task(logging.Handler):
    """One call on the worker thread. It collects the progress and the warnings of that call only."""

    def __init__(self, description: str, on_success: Callable[[Any], str | None]) -> None:
        super().__init__(logging.WARNING)
        self.description, self.on_success = description, on_success
        self.cancel_event = threading.Event()
        self.warnings: list[str] = []
        self.open_progress: list[_Progress] = []  # outermost first

    def run_work(self, work: Callable[[], Any]) -> Any:
        logger = logging.getLogger("fusion_engine")
        _current_task.set(self)
        logger.addHandler(self)
        try:
            with use_cancel_event(self.cancel_event), use_progress_display(self._track_progress):
                check_cancelled()
                with use_thread_budget(), deduplicate_logs():
                    return work()
        finally:
            logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if _current_task.get() is self:
            self.warnings.append(record.getMessage())

    @contextmanager
    def _track_progress(self, description: str, total: int) -> Iterator[ProgressCallback]:
        progress = _Progress(description, total)

        def advance() -> None:
            progress.completed += 1

        self.open_progress.append(progress)
        try:
            yield advance
        finally:
            self.open_progress.remove(progress)


class TaskRunner(QWidget):
    """A progress bar, a Cancel button and a status line for tasks that run one at a time on a worker thread."""

    busy_changed = Signal(bool)
    _finished = Signal(object, object)  # a _Task and its Future

    def __init__(self, has_progress_bar: bool = True) -> None:
        super().__init__()
        self._has_progress_bar = has_progress_bar
        self._executor = ThreadPoolExecutor(1, "fusion-engine")
        self._tasks: list[_Task] = []  # only the last one is not superseded
        self.progress_bar, self.status_label = QProgressBar(), create_label()
        self.cancel_button = create_button("Cancel", self.cancel_task)
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.progress_bar, 0, 0)
        layout.addWidget(self.cancel_button, 0, 1)
        layout.addWidget(self.status_label, 1, 0, 1, 2)
        self._timer = QTimer(self, interval=_PROGRESS_INTERVAL_MS)
        self._timer.timeout.connect(self._show_progress)
        self._finished.connect(self._finish_task, Qt.ConnectionType.QueuedConnection)
        tasks = self._tasks  # the slot must not refer to the destroyed widget
        self.destroyed.connect(lambda: _cancel_tasks(tasks))
        call_on_quit(self.cancel_task)
        self._show_progress()

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def start_task[Value](
        self, description: str, work: Callable[[], Value], on_success: Callable[[Value], str | None]
    ) -> None:
        """Cancel any earlier task and call `work`, which must not touch Qt or napari objects.

        `on_success` receives its result on the GUI thread, and returns the status line's text.
        """
        _cancel_tasks(self._tasks)
        self._tasks.append(task := _Task(description, on_success))
        self._executor.submit(task.run_work, work).add_done_callback(lambda future: self._send_result(task, future))
        if not self._timer.isActive():
            self._timer.start()
            self.busy_changed.emit(True)

    def cancel_task(self) -> None:
        _cancel_tasks(self._tasks)

    def show_status(self, text: str, is_error: bool = False) -> None:
        if (style := "color: #e8604c" if is_error else "") != self.status_label.styleSheet():  # setting it repaints
            self.status_label.setStyleSheet(style)
        self.status_label.setText(text)

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Show an error of the enclosed GUI-thread code in the status line. An unexpected one is raised too."""
        try:
            yield
        except Cancelled:
            self.show_status("Cancelled")
        except (FusionEngineError, OSError) as error:
            self.show_status(str(error), is_error=True)
        except MemoryError as error:
            self.show_status(format_memory_error(error), is_error=True)
        except Exception as error:
            self.show_status(f"{type(error).__name__}: {error}", is_error=True)
            raise

    def _send_result(self, task: _Task, future: Future) -> None:
        try:
            self._finished.emit(task, future)
        except RuntimeError:  # the widget was destroyed
            self._executor.shutdown(wait=False)

    def _finish_task(self, task: _Task, future: Future) -> None:
        self._tasks.remove(task)
        if self._tasks:
            return
        self._timer.stop()
        self._show_progress()
        self.busy_changed.emit(False)
        with self.report_errors():
            lines = [task.on_success(future.result()), *task.warnings[:_MAX_WARNINGS]]
            self.show_status("\n".join(filter(None, lines)))

    def _show_progress(self) -> None:
        for control in (self.progress_bar, self.cancel_button):
            control.setVisible(self.is_busy and self._has_progress_bar)
        if self.is_busy:
            task = self._tasks[-1]
            measurable = (progress for progress in list(task.open_progress) if progress.total > 1)
            progress = next(measurable, _Progress(task.description, 0))
            self.progress_bar.setRange(0, progress.total)
            self.progress_bar.setValue(progress.completed)
            self.show_status("Cancelling…" if task.cancel_event.is_set() else f"{progress.description}…")


def _cancel_tasks(tasks: list[_Task]) -> None:
    for task in tasks:
        task.cancel_event.set()
