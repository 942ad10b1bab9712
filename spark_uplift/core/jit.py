"""The decorator that compiles a kernel and caches its machine code on disk."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any

import numba

# numba checks only a kernel's own file for changes, so a kernel would keep a stale copy of a callee
# from another file. Naming each cache entry after all the kernels' sources prevents that.
_SOURCES = (path.read_bytes() for path in files("spark_uplift.core").iterdir() if path.name.endswith(".py"))
_SOURCE_STAMP = sum(zlib.crc32(source) for source in _SOURCES if b"@kernel" in source or b"@inline" in source)


def _compile(function: Callable[..., Any], **options: Any) -> Any:
    function.__qualname__ += f"_{_SOURCE_STAMP:x}"
    # Without numba's runtime a kernel cannot allocate, and pays no reference counting in its loops.
    dispatcher = numba.njit(nogil=True, error_model="numpy", _nrt=False, **options)(function)
    with suppress(RuntimeError, OSError):  # No writable folder: compile in each process.
        dispatcher.enable_caching()
        dispatcher._cache._impl.locator.ensure_cache_path()
        return dispatcher
    return numba.njit(nogil=True, error_model="numpy", _nrt=False, **options)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop over arrays. It releases the GIL and cannot allocate: pass it its outputs.

    A closure sent to executors must call a plain module-level function, never a kernel directly:
    a pickled kernel loses its cache.
    """
    return _compile(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small function into each kernel that calls it."""
    return _compile(function, forceinline=True)
