"""Using every core. The kernels, numpy and Arrow release the GIL, so threads are enough."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

N_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_task = threading.local()  # `abandoned`: an event for each `in_parallel` that this thread's work is part of.


def stop_if_abandoned() -> None:
    """Long work calls this now and then. Only the main thread hears an interrupt, and must wait for the rest."""
    if any(event.is_set() for event in getattr(_task, "abandoned", ())):
        raise CancelledError


def in_parallel(
    function: Callable[[Any], Any], items: Iterable[Any], n_workers: int = N_CORES
) -> Iterator[Any]:
    """The results, in order. A stream of items is drawn on only a little ahead of them."""

    def run(item: Any) -> Any:
        stop_if_abandoned()
        return function(item)

    listed = isinstance(items, Sized)
    if n_workers < 2 or (isinstance(items, Sized) and len(items) < 2):
        yield from map(run, items)
        return
    events = (*getattr(_task, "abandoned", ()), threading.Event())
    pool = ThreadPoolExecutor(n_workers, initializer=setattr, initargs=(_task, "abandoned", events))
    begun = deque[Future[Any]]()
    try:
        for item in items:
            begun.append(pool.submit(run, item))
            if not listed and len(begun) > 2 * n_workers:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        events[-1].set()
        pool.shutdown(cancel_futures=True)
