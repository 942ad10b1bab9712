"""The decorators that compile kernels. Their machine code is kept on disk by `kernel_cache`."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numba
from numba.core.compiler import Compiler
from numba.extending import overload

from spark_uplift.numerics.kernel_cache import KernelCache

_switch = threading.RLock()


def _if_known(**options: bool) -> dict[str, bool]:
    """Options that numba does not document. They only save time, so a numba without them will do."""
    try:
        from numba.core.cpu import CPUTargetOptions
    except ImportError:
        return {}
    return {name: value for name, value in options.items() if hasattr(CPUTargetOptions, name)}


def _leave_to_callers(library: Any) -> None:
    """Keep a copy for callers to link in, and mark the original as code that need not be generated."""
    library._shared_module = library._final_module.clone()
    for module, linkage in (
        (library._shared_module, "linkonce_odr"),
        (library._final_module, "available_externally"),
    ):
        for function in module.functions:
            if not function.is_declaration:
                function.linkage = linkage


class _InlineCompiler(Compiler):
    """numba would optimise a function and generate its machine code, and do both again within each caller, at
    every depth of calls. This leaves them to the kernel. A numba that has no such step is only slower."""

    def compile_extra(self, function: Any) -> Any:
        library = self.state.library = self.state.targetctx.codegen().create_library(function.__qualname__)
        library._optimize_final_module = partial(_leave_to_callers, library)
        return super().compile_extra(function)


# Without numba's runtime a kernel cannot allocate, and pays no reference counting in its loops.
_KERNEL: Any = {"nogil": True, "error_model": "numpy", **_if_known(_nrt=False, no_cfunc_wrapper=True)}
_INLINE: Any = {
    **_KERNEL,
    "forceinline": True,
    "pipeline_class": _InlineCompiler,
    **_if_known(no_cpython_wrapper=True),
}


@contextmanager
def _compiling() -> Iterator[None]:
    """Kernels rely on machine integers and vector instructions, so NUMBA_DISABLE_JIT must pass them by.

    Compiling makes millions of objects that live on, so collecting garbage meanwhile only loses time.
    """
    config: Any = numba.config
    with _switch:
        disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()
            config.DISABLE_JIT = disabled


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop over arrays. It releases the GIL and cannot allocate: pass it its outputs.

    A closure sent to executors must call a plain module-level function, never a kernel directly:
    a pickled kernel loses its cache.

    In a tuple that it takes, whatever varies in type must come late. numba 0.57 tells tuples apart by a
    description of which it loses the first 40 bytes, and would run the code of one type on another.
    """
    with _compiling():
        dispatcher: Any = numba.njit(**_KERNEL)(function)
    dispatcher.compile = _compiling()(dispatcher.compile)
    dispatcher._cache = KernelCache(function)  # A numba that did not look here would compile in each process.
    return dispatcher


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small function into each kernel that calls it. Python cannot call it."""
    with _compiling():
        return numba.njit(**_INLINE)(function)


def method(name: str) -> Any:
    """A function with which a kernel calls the method `name` of its first argument, a named tuple.

    The method is compiled into the kernel, once for each class, so a kernel can serve classes that it
    has never heard of at no cost in its loops.
    """

    def call(owner: Any, *arguments: Any) -> Any:
        return getattr(owner, name)(*arguments)

    @overload(call, jit_options=_INLINE, strict=False)
    def _compile(owner: Any, *arguments: Any) -> Any:
        return getattr(owner.instance_class, name)

    return call
