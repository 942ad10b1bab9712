import io
import json
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_uplift.errors import InputError
from spark_uplift.models import archive, storage

FRAME = support.mixed(3000, 0, 3, binary=True).assign(
    x5=pd.date_range("2020-01-01", periods=3000, freq="7h"), x6=list(np.arange(6000.0).reshape(-1, 2) % 7)
)
OPTIONS = {
    "tree": {"interval": 0.9},
    "forest": {"num_trees": 6, "interval": 0.9},
    "boosting": {"num_trees": 6},
}


@cache
def fitted(kind):
    return getattr(support, kind)(FRAME, control=0, **OPTIONS[kind])


def write_folder(path, model, **seal):
    storage.write_saved(path, {"spark_uplift": {"format_version": 1} | seal}, archive.to_bytes(model), True)
    return path


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_loaded_model_is_the_saved_one(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_CHUNK_BYTES", 500)
    model = fitted(kind)
    loaded = archive.load(write_folder(tmp_path, model))
    pd.testing.assert_frame_equal(loaded.predict(FRAME), model.predict(FRAME), check_exact=True)
    assert archive.to_bytes(loaded) == archive.to_bytes(model) and repr(loaded) == repr(model)


def test_training_loading_and_predicting_need_no_pyspark(tmp_path):
    script = """
import importlib, pkgutil, sys
sys.modules["pyspark"] = None
import pandas as pd, spark_uplift
for package in ("core", "training", "models"):
    for module in pkgutil.iter_modules([f"{spark_uplift.__path__[0]}/{package}"]):
        importlib.import_module(f"spark_uplift.{package}.{module.name}")
print(spark_uplift.load(sys.argv[1]).predict(pd.read_parquet(sys.argv[2])).uplift.tolist())
"""
    FRAME.head(20).to_parquet(tmp_path / "rows.parquet")
    paths = write_folder(tmp_path / "model", fitted("tree")), tmp_path / "rows.parquet"
    output = subprocess.run(
        [sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True
    )
    assert json.loads(output.stdout) == fitted("tree").predict(FRAME.head(20)).uplift.tolist()


def test_a_newer_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="Upgrade spark-uplift"):
        archive.load(write_folder(tmp_path, fitted("tree"), format_version=99))


@pytest.mark.parametrize(
    ("field", "value"), [("left", 10**6), ("left", 2), ("feature", 99), ("levels", 10**6)]
)
def test_an_index_out_of_bounds_never_reaches_a_kernel(tmp_path, field, value):
    model = fitted("tree")
    nodes = model.trees.nodes.copy()
    nodes[field][0] = value
    with pytest.raises(InputError, match="damaged"):
        archive.load(write_folder(tmp_path, replace(model, trees=replace(model.trees, nodes=nodes))))


def test_an_archive_with_python_objects_is_refused():
    arrays, buffer = dict(np.load(io.BytesIO(archive.to_bytes(fitted("tree"))))), io.BytesIO()
    np.savez(buffer, **arrays | {"estimates.control": arrays["estimates.control"].astype(object)})
    with pytest.raises(ValueError, match="allow_pickle"):
        archive.from_bytes(buffer.getvalue())


@settings(max_examples=60)
@given(st.sampled_from(list(OPTIONS)), st.data())
def test_a_shortened_array_is_refused(kind, data):
    arrays, buffer = dict(np.load(io.BytesIO(archive.to_bytes(fitted(kind))))), io.BytesIO()
    name = data.draw(st.sampled_from([name for name, array in arrays.items() if array.ndim and len(array)]))
    np.savez(buffer, **arrays | {name: arrays[name][:-1]})
    with pytest.raises((ValueError, IndexError)):
        archive.from_bytes(buffer.getvalue())
