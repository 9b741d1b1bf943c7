"""Runs jobs ahead of their consumer, in threads, within a budget of bytes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Yields the results of (bytes, job) pairs in order.

    One thread draws the pairs, which is where storage is read; a pool runs the jobs, which decode.
    A job larger than the whole budget runs alone.
    """

    def __init__(self, jobs: Iterable[tuple[int, Callable[[], T]]], threads: int, budget: int) -> None:
        self._budget = budget
        self._ahead = 0
        self._queue: deque[tuple[int, Future[T]]] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._pool = ThreadPoolExecutor(threads, "decode")
        self._feeder = threading.Thread(target=self._feed, args=(jobs,), name="read", daemon=True)
        self._feeder.start()

    def __iter__(self) -> Prefetcher[T]:
        return self

    def __next__(self) -> T:
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            size, future = self._queue[0]
        result = future.result()
        with self._changed:
            self._queue.popleft()
            self._ahead -= size
            self._changed.notify_all()
        return result

    def close(self) -> None:
        """Stop drawing jobs, and wait for those that are running."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._pool.shutdown(cancel_futures=True)

    def _feed(self, jobs: Iterable[tuple[int, Callable[[], T]]]) -> None:
        end: Future[T] = Future()
        try:
            for size, job in jobs:
                with self._changed:
                    while not self._closed and self._queue and self._ahead + size > self._budget:
                        self._changed.wait()
                    if self._closed:
                        return
                    self._ahead += size
                    self._queue.append((size, self._pool.submit(job)))
                    self._changed.notify_all()
            end.set_exception(StopIteration())
        except BaseException as error:
            end.set_exception(error)
        with self._changed:
            self._queue.append((0, end))
            self._changed.notify_all()
