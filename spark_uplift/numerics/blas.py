"""Keeping numpy's linear algebra on one thread.

The last bits of a solve can depend on how many threads share it, and the driver and the executors differ in
that. The matrices here are too small to gain from threads.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock

from threadpoolctl import threadpool_limits

_lock, _limits, _n_holders = Lock(), ExitStack(), 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so it is lifted only when the last of the fits that overlap ends."""
    global _n_holders
    with _lock:
        if not _n_holders:
            _limits.enter_context(threadpool_limits(1, "blas"))
        _n_holders += 1
    try:
        yield
    finally:
        with _lock:
            _n_holders -= 1
            if not _n_holders:
                _limits.close()
