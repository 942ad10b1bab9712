"""Keeping kernels' machine code on disk.

numba's own `cache=True` falls short in three ways, and has no public hook to mend them:

- It watches only a kernel's own file, so the kernel keeps a stale copy of a callee or constant from another.
- It numbers a kernel's signatures as they come, so two processes that compile different ones at once can
  leave one's code under the other's number.
- A folder that is read-only, full or gone fails the import or the call.

So each signature gets a numba cache of its own, named after all the code that goes into it. Whatever
goes wrong here, a change in numba included, costs only a compilation.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite.binding
import numba
import numpy as np


def _parts(value: Any, scope: dict[str, Any], seen: set[Any]) -> Iterator[object]:
    """What a value puts into machine code: a function's bytecode, and all that it names in any module.

    Files would not do, since one may have been replaced since it was imported.
    """
    value = inspect.unwrap(value)
    if isinstance(value, FunctionType):
        if value not in seen:
            seen.add(value)
            enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
            for part in (value.__code__, value.__defaults__, *enclosed):
                yield from _parts(part, value.__globals__, seen)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        for part in (*value.co_consts, *(scope.get(name) for name in value.co_names)):
            yield from _parts(part, scope, seen)
    elif not isinstance(value, ModuleType):
        yield value.tobytes() if isinstance(value, np.ndarray) else (value, getattr(value, "_fields", None))


def _methods(kind: Any) -> Iterator[FunctionType]:
    """Those of the named tuples in an argument's type, which `jit.method` may compile in."""
    if hasattr(kind, "instance_class"):
        for name in dir(kind.instance_class):
            if not name.startswith("_") and inspect.isfunction(member := getattr(kind.instance_class, name)):
                yield member
    for item in getattr(kind, "types", ()):
        yield from _methods(item)


class KernelCache:
    """Stands in for a dispatcher's cache. It touches no file until the kernel is first called."""

    cache_path = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function: Any = function

    def _of(self, signature: Any) -> Any:
        from numba.core.caching import FunctionCache

        function, seen = self._function, set[Any]()
        functions = [function, *(method for kind in signature for method in _methods(kind))]
        code = [list(_parts(one, {}, seen)) for one in functions]
        machine = numba.__version__, llvmlite.binding.get_host_cpu_features().flatten()
        digest = hashlib.sha256(repr((code, machine, signature)).encode()).hexdigest()
        twin = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        twin.__qualname__ = f"{function.__name__}_{digest[:16]}"
        return FunctionCache(twin)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):
            return self._of(signature).load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            self._of(signature).save_overload(signature, compiled)
