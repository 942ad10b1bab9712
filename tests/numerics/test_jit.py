"""The kernels' machine code is never run on other types than it was compiled for."""

import sys
from collections import defaultdict
from functools import partial

import numba
import numpy as np
import pytest
import support
from numba._dispatcher import compute_fingerprint
from numba.np.numpy_support import as_dtype

LOST_BYTES = 40  # See `jit.kernel`.


def example(kind):
    if isinstance(kind, numba.types.Array):
        return np.zeros((2,) * kind.ndim, as_dtype(kind.dtype))
    if isinstance(kind, numba.types.BaseTuple):
        items = [example(item) for item in kind]
        return kind.instance_class(*items) if isinstance(kind, numba.types.BaseNamedTuple) else tuple(items)
    return as_dtype(kind).type(0)


@pytest.mark.skipif(
    numba.__version__.startswith("0.57."), reason="Here the lost bytes are left uninitialised."
)
def test_tuples_differ_where_the_oldest_numba_can_see_it():
    for binary, options in ((True, {}), (False, {}), (False, {"weight_col": "weight"})):
        frame = support.mixed(3000, binary=binary)
        for fit in (partial(support.forest, num_trees=4), support.tree):
            fit(frame, max_depth=3, scattered=True, adjust=not binary, **options).explain(frame.head())
    by_visible_part = defaultdict(set)
    for module in [module for name, module in sys.modules.items() if name.startswith("spark_uplift")]:
        for kernel in vars(module).values():
            for signature in (
                kernel.signatures if isinstance(kernel, numba.core.dispatcher.Dispatcher) else ()
            ):
                for kind in (kind for kind in signature if isinstance(kind, numba.types.BaseTuple)):
                    if len(whole := compute_fingerprint(example(kind))) > LOST_BYTES:
                        by_visible_part[whole[LOST_BYTES:]].add(whole)
    assert len(by_visible_part) > 10
    assert not [wholes for wholes in by_visible_part.values() if len(wholes) > 1]
