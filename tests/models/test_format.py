"""Models saved in format version 1 keep opening, and damaged ones are refused.

The folders in `saved/` must never be made again: they stand for the models that users have saved. Each has
three arms, and features of every kind. The tree learned a decomposed "Köln". The forest learned two spellings
of it, and two of "São Paulo", as four levels. Boosting has absolute and relative effects and a T-learner.
"""

import hashlib
import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spark_uplift
from spark_uplift import InputError
from spark_uplift.models.archive import to_bytes
from spark_uplift.models.storage import read_saved
from spark_uplift.tracking import _load_pyfunc

SAVED = Path(__file__).with_name("saved")
every_kind = pytest.mark.parametrize("kind", ["tree", "forest", "boosting"])
INPUTS = ["id", "city", "spend", "joined", "seen", "member", "store", "pair"]


def released(name):
    """Some simulated rows, with the scores and contributions that the model gave when it was saved."""
    return pq.read_table(SAVED / f"{name}.parquet").to_pandas()


def assert_as_released(found, wanted):
    assert set(found) >= set(wanted) and found.best_arm.tolist() == wanted.best_arm.tolist()
    for name in wanted.columns.drop([*INPUTS, "best_arm"]):
        ours, theirs = (
            pd.DataFrame([value if np.isscalar(value) else dict(value) for value in frame[name]])
            for frame in (found, wanted)
        )
        assert set(ours) == set(theirs)
        # Version 0.1 found the t quantile to about seven digits.
        tolerance = 1e-6 if name in ("uplift_lower", "uplift_upper") else 1e-11
        np.testing.assert_allclose(ours[theirs.columns], theirs, rtol=0, atol=tolerance, err_msg=name)


@pytest.fixture
def rows(kind):
    return released(kind)


@every_kind
def test_a_version_1_model_gives_its_scores_and_contributions(kind, rows):
    model = spark_uplift.load(SAVED / kind)
    assert_as_released(model.explain(rows[INPUTS]).join(model.predict(rows)), rows)


@every_kind
def test_a_version_1_model_opens_whole(kind):
    """Saved again, it has the same header and arrays."""
    (data,) = pq.read_table(SAVED / kind / "data")["chunk"].to_pylist()
    before, after = (
        zipfile.ZipFile(io.BytesIO(archive)) for archive in (data, to_bytes(spark_uplift.load(SAVED / kind)))
    )
    assert {name: after.read(name) for name in after.namelist()} == {
        name: before.read(name) for name in before.namelist()
    }


@every_kind
def test_a_model_logged_to_mlflow_by_version_0_1_opens(kind, rows, tmp_path):
    (data,) = pq.read_table(SAVED / kind / "data")["chunk"].to_pylist()
    (tmp_path / "model.npz").write_bytes(data)
    (tmp_path / "scoring.json").write_text('{"format_version": 1}')
    np.testing.assert_allclose(_load_pyfunc(str(tmp_path)).predict(rows).uplift, rows.uplift, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "learned", "other"),
    [("tree", "Ko\u0308ln", "Köln"), ("boosting", "São\u00a0Paulo", "São Paulo")],
)
def test_a_version_1_model_knows_the_other_spellings_of_its_levels(kind, learned, other, rows):
    model = spark_uplift.load(SAVED / kind)
    own, alike, unknown = (model.predict(rows.assign(city=city)).uplift for city in (learned, other, "?"))
    assert alike.equals(own) and not unknown.equals(own)


@every_kind
def test_a_model_saves_itself_and_replaces_only_when_told_to(kind, rows, tmp_path):
    spark_uplift.load(SAVED / "tree").save(tmp_path / "model")
    model = spark_uplift.load(SAVED / kind)
    with pytest.raises(InputError, match=r"already exists.*overwrite=True"):
        model.save(tmp_path / "model")
    model.save(tmp_path / "model", overwrite=True)
    assert to_bytes(spark_uplift.load(tmp_path / "model")) == to_bytes(model)


@every_kind
def test_spark_ml_opens_a_model_that_saved_itself(spark, kind, rows, tmp_path):
    spark_uplift.load(SAVED / kind).save(path := str(tmp_path / "model"))
    model = getattr(spark_uplift, f"Uplift{kind.title()}Model").load(path)
    assert model.getOrDefault("control") == "none"
    assert_as_released(model.explain(rows[INPUTS]).join(model.predict(rows)), rows)
    assert read_saved(path)[0]["class"] == f"{type(model).__module__}.{type(model).__name__}"


@pytest.mark.parametrize("name", ["tree", "forest", "boosting", "pipeline"])
def test_spark_opens_a_version_1_model(spark, name):
    from pyspark.ml import PipelineModel

    stage = PipelineModel if name == "pipeline" else getattr(spark_uplift, f"Uplift{name.title()}Model")
    model, df = stage.load(str(SAVED / name)), spark.read.parquet(str(SAVED / f"{name}.parquet"))
    uplift = model.stages[-1] if name == "pipeline" else model
    found = uplift.explain(model.transform(df.select(INPUTS))).orderBy("id")
    assert_as_released(pd.DataFrame(found.collect(), columns=found.columns), released(name))


def damaged(data, random):
    if random.uniform() < 0.2:
        return data[: random.integers(len(data))]
    changed = bytearray(data)
    for position in random.integers(len(data), size=random.integers(1, 4)):
        changed[position] = random.choice([0, 1, 255, *b"09-e", random.integers(256)])
    return bytes(changed)


@every_kind
def test_a_damaged_file_is_refused_or_changes_no_score(kind, rows, tmp_path):
    folder, random, refused = (
        Path(shutil.copytree(SAVED / kind, tmp_path / kind)),
        np.random.default_rng(0),
        0,
    )
    for path in sorted(folder.glob("*/part-*")):
        whole = path.read_bytes()
        for _ in range(30):
            path.write_bytes(damaged(whole, random))
            try:
                model = spark_uplift.load(folder)
            except InputError:
                refused += 1
            else:
                np.testing.assert_allclose(model.predict(rows).uplift, rows.uplift, atol=1e-12)
        path.write_bytes(whole)
    assert refused > 20


@every_kind
@pytest.mark.filterwarnings("ignore")
def test_damage_behind_a_valid_checksum_is_refused_or_scores_within_bounds(kind, rows, tmp_path):
    archive, random = (
        zipfile.ZipFile(io.BytesIO(to_bytes(spark_uplift.load(SAVED / kind)))),
        np.random.default_rng(0),
    )
    for part in ("data", "metadata"):
        (tmp_path / part).mkdir()
    refused = 0
    for _ in range(250):
        victim, buffer = random.choice(archive.namelist()), io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as copy:
            for name in archive.namelist():
                copy.writestr(
                    name, damaged(archive.read(name), random) if name == victim else archive.read(name)
                )
        seal = {"format_version": 1, "sha256": hashlib.sha256(buffer.getvalue()).hexdigest()}
        (tmp_path / "metadata/part-0").write_text(json.dumps({"spark_uplift": seal}))
        pq.write_table(pa.table({"position": [0], "chunk": [buffer.getvalue()]}), tmp_path / "data/part-0")
        try:
            assert len(spark_uplift.load(tmp_path).predict(rows)) == len(rows)
        except InputError:
            refused += 1
    assert 100 < refused < 250
