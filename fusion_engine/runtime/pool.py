"""One thread budget for all parallel work, at any depth of nesting.

The caller of `map_parallel` processes items itself, and starts a worker whenever the budget has a free slot.
Items and chunks never depend on the thread count, so results do not either.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Integral

from threadpoolctl import ThreadpoolController

from fusion_engine.runtime.cpu_limits import count_available_cpus
from fusion_engine.runtime.errors import Cancelled
from fusion_engine.runtime.validation import reject_setting


@dataclass(frozen=True)
class _Budget:
    """The thread count of a scope, the slots that are free for workers, and its cancellation flag."""

    threads: int
    free_slots: threading.Semaphore
    cancelled: threading.Event = field(default_factory=threading.Event)


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)
_cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


@lru_cache(1)
def _get_threadpool_controller(module_count: int) -> ThreadpoolController:
    """Find the loaded native libraries. That takes milliseconds, so it is repeated only if `module_count` changes."""
    return ThreadpoolController()


class _SerialBlas:
    """Limits BLAS to one thread while any budget is open, because its threads change the order of summation."""

    def __init__(self) -> None:
        self._lock, self._scope_count = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._scope_count:
                self._limits = _get_threadpool_controller(len(sys.modules)).limit(limits=1, user_api="blas")
            self._scope_count += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._scope_count -= 1
            if not self._scope_count:
                self._limits.restore_original_limits()


_serial_blas = _SerialBlas()


def get_thread_count() -> int:
    """Return the thread count of the current budget; without one, the CPUs that the process may use."""
    budget = _budget.get()
    return budget.threads if budget else count_available_cpus()


def get_target_concurrency() -> int:
    """Return how many targets to process concurrently: a few fill the gaps between kernels, more only cost memory."""
    return max(2, get_thread_count() // 4)


@contextmanager
def use_thread_budget(threads: int | None = None) -> Iterator[_Budget]:
    """Limit the enclosed work to `threads` threads. None keeps the outer budget, or else uses every available CPU."""
    if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
        reject_setting("threads", threads, "a whole number of at least 1")
    budget = _budget.get()
    if budget is None or threads is not None:
        threads = threads or count_available_cpus()
        budget = _Budget(threads, threading.Semaphore(threads - 1))
    token = _budget.set(budget)
    try:
        with _serial_blas:
            yield budget
    finally:
        _budget.reset(token)


@contextmanager
def use_cancel_event(event: threading.Event) -> Iterator[None]:
    """Make the enclosed work raise `Cancelled` soon after any thread sets `event`."""
    token = _cancel_event.set(event)
    try:
        yield
    finally:
        _cancel_event.reset(token)


def check_cancelled() -> None:
    """Raise `Cancelled` after an interrupt. Call it in every long loop that may run outside the main thread."""
    budget, event = _budget.get(), _cancel_event.get()
    if (budget and budget.cancelled.is_set()) or (event and event.is_set()):
        raise Cancelled


@contextmanager
def hold_lock(lock: threading.Lock) -> Iterator[None]:
    """Hold `lock`. While this thread waits for it, the holder's nested work may use this thread's slot."""
    budget = None if lock.acquire(blocking=False) else _budget.get() or _Budget(1, threading.Semaphore(0))
    if budget:
        budget.free_slots.release()
        lock.acquire()
    try:
        if budget:
            budget.free_slots.acquire()
        yield
    finally:
        lock.release()


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_concurrency: int | None = None
) -> list[Result]:
    """Apply `function` to each item in parallel, and return the results in order.

    If several items fail, the error with the lowest index is raised. `max_concurrency` limits the number of items
    in progress, for items that need much memory.
    """
    with use_thread_budget() as budget:
        workers = _WorkerGroup(function, deque(enumerate(items)), max_concurrency, budget)
        try:
            workers.process_items()
            workers.join_workers()
        except KeyboardInterrupt:
            budget.cancelled.set()
            raise
    if workers.errors:
        raise workers.errors[min(workers.errors)]
    return [workers.results[index] for index in range(len(workers.results))]


@dataclass
class _WorkerGroup[Item, Result]:
    """The workers of one map. It is a class because closures would form a reference cycle that keeps arrays alive."""

    function: Callable[[Item], Result]
    pending: deque[tuple[int, Item]]
    max_concurrency: int | None
    budget: _Budget
    results: dict[int, Result] = field(default_factory=dict)
    errors: dict[int, BaseException] = field(default_factory=dict)
    _threads: list[threading.Thread] = field(default_factory=list)
    _start_lock: threading.Lock = field(default_factory=threading.Lock)

    def process_items(self) -> None:
        while not self.errors:
            try:
                index, item = self.pending.popleft()
            except IndexError:
                return
            if self.pending:
                self._start_worker()
            try:
                check_cancelled()
                self.results[index] = self.function(item)
            except (Exception, Cancelled) as error:
                self.errors[index] = error

    def join_workers(self) -> None:
        if self._threads:
            self.budget.free_slots.release()  # nested work may use this thread's slot while it waits
            for thread in self._threads:
                thread.join()
            self.budget.free_slots.acquire()

    def _start_worker(self) -> None:
        with self._start_lock:
            is_below_limit = self.max_concurrency is None or len(self._threads) + 1 < self.max_concurrency
            if is_below_limit and self.budget.free_slots.acquire(blocking=False):
                context = copy_context()
                thread = threading.Thread(target=context.run, args=(self._run_worker,), daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # a limit on threads or memory; the slot stays acquired, so it is not retried
                    return
                self._threads.append(thread)

    def _run_worker(self) -> None:
        try:
            self.process_items()
        finally:
            self.budget.free_slots.release()


def map_chunks[Result](function: Callable[[int, int], Result], count: int, chunk_size: int) -> list[Result]:
    """Call `function(start, stop)` in parallel on consecutive ranges of `chunk_size` of the `count` items."""
    return map_parallel(lambda start: function(start, min(start + chunk_size, count)), range(0, count, chunk_size))
