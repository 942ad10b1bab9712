import os
import subprocess
import sys

import pytest

PROGRAM = """
import numba, numpy as np
from spark_uplift.numerics.lanes import LANES, TABLE, load, look_up, store

@numba.njit
def run(table, values, found):
    for at in range(0, len(values), LANES):
        value = load(values, at)
        store(found, at, look_up(table, 3, value) - (value >> 2) & (value > 99) | (value == 7))

table, values = np.arange(200, 232, dtype=np.uint8), np.arange(256, dtype=np.uint8)
run(table, values, found := np.empty_like(values))
expected = np.where(values > 99, table[3 + values % TABLE] - (values >> 2), np.where(values == 7, 255, 0))
assert np.array_equal(found, expected)
"""


@pytest.mark.parametrize("cpu", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["this CPU", "no extensions"])
def test_lanes_do_what_numpy_does(cpu):
    assert subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | cpu).returncode == 0
