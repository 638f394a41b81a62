import gc
import threading
import time
import weakref

import pytest

from fusion_engine.runtime.errors import Cancelled, UsageError
from fusion_engine.runtime.pool import hold_lock, map_chunks, map_parallel, use_cancel_event, use_thread_budget


class ConcurrencyCounter:
    """Records the maximum number of threads that run `process_item` concurrently."""

    def __init__(self):
        self.lock, self.active, self.max_active = threading.Lock(), 0, 0

    def process_item(self, item):
        with self.lock:
            self.active += 1
            self.max_active = max(self.max_active, self.active)
        time.sleep(0.002)
        with self.lock:
            self.active -= 1
        return item


@pytest.mark.parametrize("threads", [1, 3])
def test_nested_maps_preserve_order_within_one_budget(threads):
    counter = ConcurrencyCounter()
    with use_thread_budget(threads):
        result = map_parallel(lambda n: map_parallel(counter.process_item, range(n)), range(12))
    assert result == [list(range(n)) for n in range(12)]
    assert counter.max_active <= threads


def test_map_uses_all_threads_of_budget():
    barrier = threading.Barrier(3, timeout=30)
    with use_thread_budget(3):
        assert sorted(map_parallel(lambda _: barrier.wait(), range(3))) == [0, 1, 2]


def test_max_concurrency_limits_items_in_progress():
    counter = ConcurrencyCounter()
    with use_thread_budget(8):
        map_parallel(counter.process_item, range(40), max_concurrency=2)
    assert counter.max_active <= 2


def test_map_raises_error_with_lowest_index():
    def raise_key_error(item):
        time.sleep(0.01 * (item == 0))
        raise KeyError(item)

    with use_thread_budget(4), pytest.raises(KeyError, match="0"):
        map_parallel(raise_key_error, range(9))


def test_map_chunks_covers_range():
    assert map_chunks(lambda *bounds: bounds, 7, 3) == [(0, 3), (3, 6), (6, 7)]


def test_budget_rejects_zero_threads():
    with pytest.raises(UsageError, match="at least 1"), use_thread_budget(0):
        pass


def test_map_completes_when_threads_cannot_start(monkeypatch):
    def fail_to_start(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    with use_thread_budget(4):
        assert map_parallel(abs, range(-9, 0)) == list(range(9, 0, -1))


def test_results_are_freed_without_garbage_collection():
    gc.disable()
    try:
        with use_thread_budget(2):
            result = weakref.ref(map_parallel(lambda _: ConcurrencyCounter(), range(3))[0])
        assert result() is None
    finally:
        gc.enable()


def test_cancel_event_stops_nested_work_in_its_scope_only():
    event, visited = threading.Event(), []

    def visit(item):
        visited.append(item)
        event.set()

    with pytest.raises(Cancelled), use_cancel_event(event), use_thread_budget(1):
        map_parallel(visit, range(5))
    assert visited == [0]
    assert map_parallel(abs, [-1]) == [1]


def test_lock_holder_gets_the_slot_of_a_waiting_thread():
    lock, barrier = threading.Lock(), threading.Barrier(2, timeout=20)
    deadline, thread_ids = time.monotonic() + 20, set()

    def record_thread(_):
        thread_ids.add(threading.get_ident())
        time.sleep(0.001)

    def run_item(_):
        barrier.wait()
        with hold_lock(lock):
            while len(thread_ids) < 2:
                assert time.monotonic() < deadline
                map_parallel(record_thread, range(4))

    with use_thread_budget(2):
        map_parallel(run_item, range(2))
