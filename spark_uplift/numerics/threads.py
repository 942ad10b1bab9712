"""Using every core. The kernels, numpy and Arrow release the GIL, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

N_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(
    function: Callable[[Any], Any], items: Iterable[Any], n_workers: int = N_CORES
) -> Iterator[Any]:
    """The results, in order. A stream of items is drawn on only a little ahead of them."""
    listed = isinstance(items, Sized)
    if n_workers < 2 or (isinstance(items, Sized) and len(items) < 2):
        yield from map(function, items)
        return
    pool, begun = ThreadPoolExecutor(n_workers), deque[Future[Any]]()
    try:
        for item in items:
            begun.append(pool.submit(function, item))
            if not listed and len(begun) > 2 * n_workers:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
