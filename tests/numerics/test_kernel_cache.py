"""Kernels in a small package of their own, each run in a new process."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import spark_uplift

FILES = {
    "__init__.py": "",
    "constants.py": "STEP = 1",
    "callee.py": """
from spark_uplift.numerics.jit import inline
from toy.constants import STEP

@inline
def stepped(x):
    return x + STEP
""",
    "owner.py": """
from typing import NamedTuple

class Scale(NamedTuple):
    factor: int

    def apply(self, x):
        return self.factor * x
""",
    "caller.py": """
import numpy as np
from spark_uplift.numerics.jit import kernel, method
from toy.callee import stepped

apply = method("apply")

@kernel
def compute(scale, x):
    return apply(scale, stepped(x)) + np.uint8(256 + x - x)  # Only a machine integer wraps round to 0.
""",
}
CALL = "print(compute(Scale(10), 1), len(compute.stats.cache_hits))"


class Toy:
    def __init__(self, folder):
        self.folder, self.path, self.cache = folder, folder, folder / "cache"
        (folder / "toy").mkdir()
        for name, text in FILES.items():
            (folder / "toy" / name).write_text(text)

    def edit(self, name, old, new):
        (self.folder / "toy" / name).write_text(FILES[name].replace(old, new))

    def run(self, code=CALL, **variables):
        paths = os.pathsep.join(map(str, [self.path, Path(spark_uplift.__file__).parents[1]]))
        cache = dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"), str(self.cache))
        program = f"from toy.caller import compute\nfrom toy.owner import Scale\n{code}"
        environment = os.environ | cache | variables | {"PYTHONPATH": paths}
        return subprocess.check_output([sys.executable, "-Bc", program], env=environment, text=True).strip()


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)


def test_code_is_kept_until_anything_that_went_into_it_changes(toy):
    assert [toy.run(), toy.run()] == ["20 0", "20 1"]
    toy.edit("constants.py", "1", "2")
    assert toy.run() == "30 0"
    toy.edit("callee.py", "x + STEP", "x - STEP")
    assert toy.run() == "-10 0"
    toy.edit("owner.py", "factor * x", "factor + x")
    assert toy.run() == "9 0"


def test_signatures_share_no_file_that_two_processes_could_race_for(toy):
    toy.run("compute(Scale(10), 1)")
    first = {path: path.read_bytes() for path in toy.cache.rglob("*.nb?")}
    toy.run("compute(Scale(0.5), 1)")
    assert len(first) == 2 and len(list(toy.cache.rglob("*.nb?"))) == 4
    assert all(path.read_bytes() == content for path, content in first.items())


def test_a_damaged_cache_costs_only_a_compilation(toy):
    toy.run()
    for path in toy.cache.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:20])
    assert toy.run() == "20 0"


def test_nowhere_to_write_from_the_first_call_on(toy):
    """A file where each folder should be stops even the superuser."""
    (toy.folder / "toy" / "__pycache__").touch()
    lose = f"import shutil; shutil.rmtree({str(toy.cache)!r}); open({str(toy.cache)!r}, 'w').close()"
    assert toy.run(f"compute(Scale(0.5), 1)\n{lose}\n{CALL}") == "20 0"
    assert toy.run() == "20 0"


def test_a_full_disk(toy):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert toy.run(f"{full}\n{CALL}") == "20 0"


def test_from_a_zip(toy):
    toy.path = toy.folder / "toy.zip"
    with zipfile.ZipFile(toy.path, "w") as archive:
        for name, text in FILES.items():
            archive.writestr(f"toy/{name}", text)
    assert toy.run() == "20 0"


def test_numba_disable_jit_holds_for_other_code_only(toy):
    other = "import numba; f = lambda: 0; print(numba.njit(f) is f)"
    assert toy.run(f"{CALL}\n{other}", NUMBA_DISABLE_JIT="1").split() == ["20", "0", "True"]
