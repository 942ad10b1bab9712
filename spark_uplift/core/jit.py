"""The decorator that compiles a kernel and caches its machine code on disk."""

import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

import numba


@cache
def _source_stamp(module: str) -> int:
    """A checksum of a module and of all the core modules that it imports."""
    package, _, name = module.rpartition(".")
    source = files(package).joinpath(f"{name}.py").read_bytes()
    imported = re.findall(rb"^from (spark_uplift\.core\.\w+) import", source, re.MULTILINE)
    return zlib.crc32(source + repr([_source_stamp(other.decode()) for other in imported]).encode())


def _compile(function: Callable[..., Any], **options: Any) -> Any:
    # numba checks only a kernel's own file for changes, so a kernel would keep a stale copy of a callee
    # from another file. Naming each cache entry after the sources that it may call prevents that.
    function.__qualname__ += f"_{_source_stamp(function.__module__):x}"
    # Without numba's runtime a kernel cannot allocate, and pays no reference counting in its loops.
    options |= {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
    dispatcher = numba.njit(**options)(function)
    with suppress(RuntimeError, OSError):  # No writable folder: compile in each process.
        dispatcher.enable_caching()
        dispatcher._cache._impl.locator.ensure_cache_path()
        return dispatcher
    return numba.njit(**options)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop over arrays. It releases the GIL and cannot allocate: pass it its outputs.

    A closure sent to executors must call a plain module-level function, never a kernel directly:
    a pickled kernel loses its cache.
    """
    return _compile(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small function into each kernel that calls it. Python cannot call it."""
    return _compile(function, forceinline=True, no_cpython_wrapper=True)
