"""The Estimators as users meet them: raw columns, bad input, scoring, saving and Spark ML's tools."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import functions as F

import spark_uplift
from spark_uplift import (
    InputError,
    UpliftBoosting,
    UpliftEvaluator,
    UpliftForest,
    UpliftForestModel,
    UpliftTree,
    UpliftTreeModel,
    datasets,
)

ROW_BY_ROW = {
    "honest": False,
    "adjust": False,
    "prune": False,
    "max_depth": 1,
    "min_samples_arm": 2,
    "min_samples_leaf": 4,
}
HUGE = 2**60
# Each kind of column, as SQL on a number k from 0 to 3, and how its split between 1 and 2 must read.
KINDS = {
    "big.int": (f"{HUGE} + k", f"big.int <= {HUGE + 1}"),
    "Dé cimal": ("cast(k / 100 AS decimal(10, 2))", "Dé cimal <= 0.015"),
    "back`tick": ("k > 1", "back`tick = false"),
    "day": ("date_add(date'2024-02-27', int(k))", "day <= 2024-02-28"),
    "moment": ("timestamp_seconds(1700000000 + 2 * k)", "moment <= 2023-11-14 22:13:23"),
    "wall": (
        "timestampadd(MINUTE, 2 * k, timestamp_ntz'2024-03-10 02:00:00')",
        "wall <= 2024-03-10 02:03:00",
    ),
    "text": ("array('', 'a', 'b', NULL)[int(k)]", "text"),
    "list": ("array(0.5, float(k))", "list[1] <= 1.5"),
    "infinite": ("array(double('-inf'), 0, double('inf'), double('nan'))[int(k)]", "infinite <= 0"),
}


@pytest.fixture(scope="module")
def typed(spark):
    df = spark.range(80).selectExpr("id", "id % 4 AS k", "id % 8 > 3 AS treatment")
    columns = [F.expr(sql).alias(name) for name, (sql, _) in KINDS.items()]
    return df.select("*", F.expr("int(treatment AND k > 1)").alias("outcome"), *columns)


@pytest.fixture(scope="module")
def rows():
    return datasets.local("nie_wager", 2000, setup="B")


@pytest.fixture(scope="module")
def df(spark, rows):
    return spark.createDataFrame(rows)


@pytest.fixture(scope="module")
def forest(df):
    return UpliftForest(feature_cols=["x1", "x2"], num_trees=8, adjust=False, interval=0.9).fit(df)


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_column_splits_prints_and_scores(typed, name):
    model = UpliftTree(feature_cols=[name.upper()], **ROW_BY_ROW).fit(typed)
    assert KINDS[name][1] in model.segments().rule[0]
    assert set(model.transform(typed).select("k", "uplift").collect()) == {(0, 0), (1, 0), (2, 1), (3, 1)}


def test_predict_reads_pandas_types_as_transform_reads_sparks(typed):
    frame = pd.DataFrame(
        {
            "big.int": pd.array([HUGE + 1, HUGE + 2], "Int64"),
            "Dé cimal": [decimal.Decimal("0.01"), decimal.Decimal("0.02")],
            "day": [datetime.date(2024, 2, 28), datetime.date(2024, 2, 29)],
            "moment": pd.to_datetime([1700000002, 1700000004], unit="s", utc=True).tz_convert("Asia/Tokyo"),
            "list": [[0.5, 1], [0.5, 2]],
        }
    )
    for name in frame:
        assert UpliftTree(feature_cols=[name], **ROW_BY_ROW).fit(typed).predict(frame).uplift.tolist() == [
            0,
            1,
        ]


def test_dense_and_sparse_vectors_are_features(spark):
    def vector(k):
        return Vectors.sparse(2, {}) if k == 0 else Vectors.dense(0, k)

    df = spark.createDataFrame(
        [(vector(i % 4), i % 8 // 4, int(i % 8 > 5)) for i in range(80)], ["v", "treatment", "outcome"]
    )
    model = UpliftTree(feature_cols=["v"], **ROW_BY_ROW).fit(df)
    assert model.segments().rule.tolist() == ["v[1] <= 1.5", "v[1] > 1.5"]
    assert model.transform(df).agg(F.sum("uplift")).first()[0] == 40


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"outcome": "if(id < 3, NULL, outcome)"}, {}, "'outcome' is null.* in 3 of 2,000 rows.*df.filter"),
        ({"treatment": "if(id < 2, NULL, treatment)"}, {}, "'treatment' is null in 2 of"),
        (
            {"treatment": "array('Control', 'control ', 'B')[int(id % 3)]"},
            {"control": "B"},
            "'Control', 'control '",
        ),
        ({"treatment": "array('A', 'B')[treatment]"}, {}, "Set control.*'A', 'B'"),
        ({"treatment": "1"}, {}, "only the arm '1'"),
        ({"treatment": "id"}, {}, "more than 100 values"),
        ({"w": "id - 5"}, {"weight_col": "w"}, "'w' is null, negative or not finite in 5 of"),
        ({"p": "id"}, {"propensity_col": "p"}, r"'p' is null or outside \(0, 1\)"),
        ({"treatment": "int(id % 5 = 0)", "p": "0.2"}, {"propensity_col": "p"}, "use 1 minus it"),
        ({}, {"criterion": "kl"}, "column 'outcome'.*'causal'"),
        ({}, {"feature_cols": ["x1", "Outcome"]}, "outcome_col, so it cannot be a feature"),
        ({}, {"feature_cols": ["x11"]}, "Did you mean 'x1'"),
        ({"x1": "map(1, 2)"}, {}, "'x1' holds map"),
        ({"x1": "sequence(0, id % 2)"}, {}, "'x1' has from 1 to 2 values"),
        ({}, {"max_dept": 3}, "Did you mean 'max_depth'"),
    ],
)
def test_bad_input_is_named_with_its_mend(df, change, options, message):
    changed = df.withColumns({name: F.expr(sql) for name, sql in change.items()}) if change else df
    with pytest.raises(InputError, match=message):
        UpliftTree(**{"feature_cols": ["x1"], **options}).fit(changed)


def test_no_rows_is_an_error(df):
    with pytest.raises(InputError, match="no rows"):
        UpliftTree(feature_cols=["x1"]).fit(df.filter("id < 0"))


def test_transform_keeps_every_row_and_column_and_agrees_with_predict(df, rows, forest):
    unscored = df.select("x2", F.lit(1).alias("odd.name"), "id", F.col("x1").alias("X1"))
    scored = forest.transform(unscored).toPandas().sort_values("id", ignore_index=True)
    expected = forest.predict(rows)
    assert list(scored) == [*unscored.columns, *expected]
    for name in expected:
        assert [dict(v) if isinstance(v, list) else v for v in scored[name]] == expected[name].tolist()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["x1", "x2", "1 AS Uplift"], "already has a column 'Uplift'"),
        (["x1"], "no column 'x2'"),
        (["x1", "string(x2) AS x2"], "'x2' holds string"),
    ],
)
def test_scoring_names_the_wrong_column(df, forest, columns, message):
    with pytest.raises(InputError, match=message):
        forest.transform(df.selectExpr(*columns))


def test_a_saved_model_loads_with_and_without_spark(forest, rows, tmp_path):
    path = tmp_path / "model"
    forest.save(str(path))
    for loaded in (UpliftForestModel.load(str(path)), spark_uplift.load(path)):
        pd.testing.assert_frame_equal(loaded.predict(rows), forest.predict(rows))
    with pytest.raises(InputError, match="already exists"):
        forest.save(str(path))
    with pytest.raises(InputError, match=r"UpliftForestModel\.load"):
        UpliftTreeModel.load(str(path))
    with pytest.raises(InputError, match="no saved model"):
        UpliftForestModel.load(str(tmp_path / "nowhere"))


def test_a_pipeline_saves_and_loads(df, tmp_path):
    model = Pipeline(stages=[UpliftBoosting(feature_cols=["x1", "x2"], num_trees=4, adjust=False)]).fit(df)
    model.save(str(tmp_path / "pipeline"))
    scores = [
        m.transform(df).agg(F.max("uplift")).first()[0]
        for m in (model, PipelineModel.load(str(tmp_path / "pipeline")))
    ]
    assert scores[0] == scores[1] > 1


def test_an_estimator_saves_its_parameters(spark, tmp_path):
    UpliftTree(feature_cols=["a"], max_depth=np.int64(2), control="none").save(str(tmp_path / "tree"))
    loaded = UpliftTree.load(str(tmp_path / "tree"))
    assert [loaded.getOrDefault(name) for name in ("feature_cols", "max_depth", "control")] == [
        ["a"],
        2,
        "none",
    ]


def test_cross_validation_in_parallel_prefers_a_tree_that_splits(df):
    tree = UpliftTree(feature_cols=["x1", "x2"], adjust=False, prune=False)
    grid = ParamGridBuilder().addGrid(tree.max_depth, [0, 2]).build()
    validator = CrossValidator(
        estimator=tree, estimatorParamMaps=grid, evaluator=UpliftEvaluator(), numFolds=2, parallelism=2
    )
    assert validator.fit(df).bestModel.getOrDefault("max_depth") == 2


def test_hillstrom_womens_email_works_on_those_who_bought_womens(spark, real_data):
    df = spark.read.csv(str(real_data / "hillstrom.csv"), header=True, inferSchema=True)
    roles = {"treatment_col": "segment", "outcome_col": "visit", "control": "No E-Mail"}
    scored = UpliftTree(feature_cols=df.columns[:8], **roles).fit(df).transform(df)
    effects = dict(scored.groupBy("womens").agg(F.avg(F.col("arm_uplift")["Womens E-Mail"])).collect())
    assert effects == pytest.approx({0: 0.011, 1: 0.073}, abs=0.012)
