"""Any local table goes in, and the same kind comes out."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import support
from sklearn.base import clone

from spark_uplift import (
    InputError,
    UpliftBoosting,
    UpliftEvaluator,
    UpliftForest,
    UpliftTree,
    allocate,
    check_experiment,
    evaluate,
    train_test_split,
)
from spark_uplift.experiment import sample
from spark_uplift.models.archive import to_bytes
from spark_uplift.tables.arrow.table import ArrowTable

FEATURES = ["x1", "x2", "x3", "x4"]
ROLES = {"treatment_col": "arm", "outcome_col": "sales", "control": 0}


@pytest.fixture(scope="module")
def frame():
    frame = support.mixed(6000, n_arms=3).rename(columns={"treatment": "arm", "outcome": "sales"})
    return frame.assign(sales=frame.sales.round(1)).set_index(frame.id[::-1].astype(str).rename("label"))


@pytest.fixture(scope="module")
def model(frame):
    return UpliftForest(feature_cols=FEATURES, num_trees=8, **ROLES).fit(frame)


@pytest.fixture(scope="module")
def kinds(frame, tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("kinds"), pa.Table.from_pandas(frame, preserve_index=False)
    frame.to_parquet(folder / "rows.parquet", index=False, row_group_size=700)
    frame.to_csv(folder / "rows.csv", index=False)
    return {
        "categories": frame.astype({"x3": "category", "x2": "Int8"}),
        "polars": pl.from_pandas(frame).with_columns(pl.col("x1").fill_null(np.nan)),
        "lazy": pl.from_pandas(frame).lazy(),
        "pyarrow": table,
        "dataset": ds.dataset(folder / "rows.parquet"),
        "parquet": folder / "rows.parquet",
        "csv": str(folder / "rows.csv"),
    }


@pytest.mark.parametrize("id_col", ["id", None])
@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(
    "estimator", [UpliftTree, partial(UpliftForest, num_trees=4), partial(UpliftBoosting, num_trees=4)]
)
def test_every_kind_of_table_gives_the_same_model(frame, kinds, monkeypatch, estimator, sampled, id_col):
    if sampled:
        monkeypatch.setattr(sample, "_ROWS", 1000)
        monkeypatch.setattr(sample, "_FEWEST_ROWS", 1000)
    fit = estimator(
        feature_cols=FEATURES, id_col=id_col, max_depth=2, adjust=estimator is UpliftTree, **ROLES
    ).fit
    expected = to_bytes(fit(frame.sample(frac=1, random_state=0)).local)
    assert {name for name, data in kinds.items() if to_bytes(fit(data).local) != expected} == set()


def test_a_result_is_of_the_inputs_kind_and_in_its_order(frame, kinds, model):
    def job(data):
        scored = model.transform(train_test_split(data, 0.5, "id")[1])
        return allocate(scored, cost=0.05, budget=40), evaluate(scored).qini

    expected, qini = job(frame)
    assert (
        expected.index.equals(frame.index[frame.id.isin(expected.id)]) and expected.id.is_monotonic_increasing
    )
    assert (expected.action != "0").sum() == 800
    pd.testing.assert_frame_equal(expected[frame.columns], frame.loc[expected.index])
    for name, data in kinds.items():
        audience, found = job(data)
        assert type(audience) is (pa.Table if name in ("dataset", "parquet", "csv") else type(data))
        audience = audience.collect() if name == "lazy" else audience
        assert np.array_equal(audience["id"], expected.id) and np.array_equal(
            audience["uplift"], expected.uplift
        )
        assert found == pytest.approx(qini)
        if name not in ("categories", "polars", "lazy"):  # Ties are broken by a hash of the rows' own types.
            assert audience["action"].to_pylist() == expected.action.tolist()


def test_the_users_frame_is_left_alone_whatever_else_it_holds(frame, model):
    odd = frame.assign(mixed=[1, "a", None] * 2000, span=pd.Timedelta("1D")).rename(columns={"weight": 7})
    odd.index = pd.Index([0, 1] * 3000)
    before = odd.copy()
    train, test = train_test_split(odd)
    scored = allocate(model.transform(test), 0.05, budget=5)
    scored.iloc[0, 0] = -1
    assert len(train) + len(scored) == len(odd) and list(scored.columns[: odd.shape[1]]) == list(odd.columns)
    pd.testing.assert_frame_equal(odd, before)
    assert not odd.attrs and list(model.predict(scored).columns) == [
        "uplift",
        "best_arm",
        "arm_uplift",
        "arm_outcome",
    ]
    with pytest.raises(InputError, match="'mixed' holds mixed kinds of values"):
        UpliftTree(feature_cols=["mixed"], **ROLES).fit(odd)


def test_no_rows_give_no_rows_with_every_column(frame, kinds, model):
    for empty in (frame[:0], kinds["polars"][:0], kinds["pyarrow"][:0]):
        audience = allocate(model.transform(train_test_split(empty)[0]), 0.1, budget=1)
        assert audience.shape == (0, frame.shape[1] + 6)


def test_copies_of_a_row_fill_a_budget_exactly():
    rows = pd.DataFrame({"kind": np.arange(300) % 3, "s": 1.0})
    assert (allocate(rows, 2, 5, 301, score_col="s").action == "treatment").sum() == 150


def test_a_source_is_streamed_and_never_held():
    batch, peak = pa.record_batch([np.arange(50_000) % 9.0], ["x"]), []

    def read(names):
        for number in range(60):
            peak.append(pa.total_allocated_bytes())
            x = pa.compute.add(batch["x"], number % 2)
            arm = pa.compute.greater(x, 4)
            yield pa.record_batch([x, arm, pa.compute.negate(x)], ["x", "treatment", "outcome"]).select(names)

    table = ArrowTable.of_batches(next(read(["x", "treatment", "outcome"])).schema, read)
    assert check_experiment(table).arms.rows.sum() == 3_000_000
    assert max(peak) - peak[0] < 60 * 2 * batch.nbytes / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sales": 1e31}, "'sales' is beyond the limit of 1e\\+30 in size in 1 of 6,000 rows"),
        ({"sales": np.inf}, "'sales' is null, NaN or infinite in 1 of 6,000 rows"),
        (
            {"arm": np.nan},
            "'arm' is null or NaN in 1 of 6,000 rows. Mend those rows, or keep only those where",
        ),
    ],
)
def test_a_bad_row_is_counted_with_its_true_cause(frame, change, message):
    changed = frame.assign(
        **{name: frame[name].where(frame.id != 5, value) for name, value in change.items()}
    )
    with pytest.raises(InputError, match=message):
        UpliftTree(feature_cols=FEATURES, **ROLES).fit(changed)


@pytest.mark.parametrize("stage", [UpliftTree, UpliftForest, UpliftBoosting, UpliftEvaluator])
def test_scikit_learn_clones_it(stage):
    original = stage(feature_cols=FEATURES, **ROLES)
    twin = clone(original).set_params(outcome_col="visits")
    assert twin.get_params() == original.get_params() | {"outcome_col": "visits"}
    assert original.get_params()["outcome_col"] == "sales"


def test_the_whole_job_needs_neither_pyspark_nor_java(frame, tmp_path):
    frame.to_csv(tmp_path / "trial.csv")
    script = f"""
import sys; sys.modules["pyspark"] = None
from sklearn.base import clone
from spark_uplift import *
train, test = train_test_split("trial.csv", id_col="id")
model = clone(UpliftTree(feature_cols={FEATURES}, **{ROLES})).setParams(interval=0.9).fit(train)
model.save("model"); model.write().overwrite().save("model")
scored = UpliftTreeModel.load("model").transform(test)
assert scored.equals(load("model").transform(test)) and "uplift_lower" in scored.column_names
result = evaluate(scored, cost=0.05); result.to_html("report.html")
assert result.beats_random and UpliftEvaluator().evaluate(scored) == evaluate(scored).qini
print(sum(action != "0" for action in allocate(scored, 0.05, budget=10)["action"].to_pylist()))
"""
    environment = {"PATH": "", "PYTHONPATH": ":".join(sys.path)}
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert ran.stdout == "200\n", ran.stderr
