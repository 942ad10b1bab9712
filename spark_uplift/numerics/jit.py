"""The decorator that compiles a kernel and caches its machine code on disk."""

import hashlib
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.resources import files
from typing import Any

import numba


@cache
def _source_stamp(module: str) -> int:
    """A checksum of a module and of all the modules with kernels that it imports."""
    package, _, name = module.rpartition(".")
    source = files(package).joinpath(f"{name}.py").read_bytes()
    imported = re.findall(rb"^from (spark_uplift\.(?:numerics|bins|trees)\.\w+) import", source, re.MULTILINE)
    return zlib.crc32(source + repr([_source_stamp(other.decode()) for other in imported]).encode())


def _save_by_signature(entries: Any, key: Any, code: Any) -> None:
    # numba gives each signature the next free number, so two workers that compile different signatures
    # at once can leave one's code under the other's name. With these names a race loses an entry at worst.
    name = entries._data_name(int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:6]))
    entries._save_data(name, code)
    entries._save_index(entries._load_index() | {key: name})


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
        entries = dispatcher._cache._cache_file
        entries.save = partial(_save_by_signature, entries)
        return dispatcher
    return numba.njit(**options)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop over arrays. It releases the GIL and cannot allocate: pass it its outputs.

    A closure sent to executors must call a plain module-level function, never a kernel directly:
    a pickled kernel loses its cache.

    In a tuple that it takes, whatever varies in type must come late. numba 0.57 tells tuples apart by a
    description of which it loses the first 40 bytes, and would run the code of one type on another.
    """
    return _compile(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small function into each kernel that calls it. Python cannot call it."""
    return _compile(function, forceinline=True, no_cpython_wrapper=True)
