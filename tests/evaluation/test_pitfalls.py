"""Inputs that break this kind of tool, each with the right result."""

import json

import numpy as np
import pandas as pd
import pytest
from evaluation_rows import measured
from local_ranking import ranked
from pyspark.sql import functions as F

from spark_uplift import (
    InputError,
    UpliftEvaluator,
    UpliftTree,
    allocate,
    check_experiment,
    evaluate,
    rank_features,
    train_test_split,
)

N = 4000


@pytest.fixture(scope="module")
def trial(spark, tmp_path_factory):
    rng = np.random.default_rng(0)
    x, arm = rng.random(N), rng.integers(0, 2, N)
    rows = {"id": np.arange(N), "x": x, "treatment": arm, "outcome": rng.random(N) < 0.2 + 0.5 * arm * x}
    path = tmp_path_factory.mktemp("trial") / "rows.parquet"
    pd.DataFrame(rows | {"uplift": x / 2}).to_parquet(path)
    return spark.read.parquet(str(path))


@pytest.fixture(params=["true", "false"])
def either_ansi(spark, request):
    before = spark.conf.get("spark.sql.ansi.enabled")
    spark.conf.set("spark.sql.ansi.enabled", request.param)
    yield
    spark.conf.set("spark.sql.ansi.enabled", before)


def new_arm_each_read():
    return F.when(F.col("id") > 30, F.col("treatment")).otherwise(F.unix_micros(F.current_timestamp()))


def test_a_control_without_events_by_chance_proves_nothing():
    """Nobody is moved. The score finds the likely responders, and 6% of the rows are control."""
    claims, covered = 0, 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        x, arm = rng.random(5000), rng.random(5000) < 0.94
        measures = measured(x, arm, rng.random(5000) < 0.012 * x**2)
        effect = measures.arm_table().iloc[1]
        findings = {effect["finding"], *measures.deciles()["finding"]}
        claims += measures.beats_random() or findings != {"unclear"}
        covered += effect["effect_lower"] < 0 < effect["effect_upper"]
    assert claims == 0 and covered >= 56


def test_a_large_control_without_events_is_believed():
    rng = np.random.default_rng(0)
    x, arm = rng.random(5000), rng.random(5000) < 0.5
    measures = measured(x, arm, arm & (rng.random(5000) < 0.2 * x))
    assert measures.beats_random() and measures.arm_table().at["1", "finding"] == "helped"


def test_one_row_with_nearly_all_the_weight_proves_nothing():
    rng = np.random.default_rng(0)
    x, arm = rng.random(5000), np.arange(5000) % 2
    measures = measured(x, arm, rng.normal(size=5000), weight=np.where(np.arange(5000) == 3, 1e9, 1.0))
    assert measures.is_too_small() and measures.arm_table().at["1", "finding"] == "unclear"


def test_25_idle_arms_are_rarely_said_to_work():
    claims = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        arms = measured(rng.random(10_000), rng.integers(0, 25, 10_000), rng.random(10_000) < 0.2).arm_table()
        claims += arms["finding"].isin(["helped", "harmed"]).any()
    assert claims <= 4


def test_25_arms_at_a_rare_response_are_finite_and_get_no_verdict(spark):
    arms = range(1, 25)
    rows = spark.range(20_000).selectExpr(
        "id % 25 AS treatment",
        "pmod(xxhash64(id), 500) = 0 AND id % 25 > 0 AS outcome",
        *(f"pmod(xxhash64(id, {arm}), 100) / 1e4 AS s{arm}" for arm in arms),
    )
    result = evaluate(rows, control=0, score_col={arm: f"s{arm}" for arm in arms})
    assert "fewer than ten events" in result.verdict and not result.beats_random
    for table in (result.metrics, result.curve, result.deciles, result.policies, result.experiment.arms):
        assert np.isfinite(table.select_dtypes("number")).all(axis=None)


def test_ranking_sees_inside_a_feature_that_is_98_percent_zero():
    rng, n = np.random.default_rng(0), 50_000
    x, arm = (rng.random(n) < 0.02) * rng.random(n), rng.integers(0, 2, n)
    outcome = rng.random(n) < 0.5 + arm * (x > 0) * (x - 0.5) * 0.9
    frame = pd.DataFrame({"x": x, "treatment": arm, "outcome": outcome})
    assert ranked(frame, "causal", batch_rows=n).z["x"] > 5


@pytest.mark.parametrize(
    ("feature", "rules"),
    [
        ("1152921504606846976 + if(x > 0.5, 1, 0)", ["f > 1152921504606846976", "f <= 1152921504606846976"]),
        ("if(x > 0.5, null, if(x > 0.2, '(missing)', ''))", ["f is null", "f is not null"]),
        ("array(0D, if(x > 0.5, double('nan'), double('-inf')))", ["f[1] is null", "f[1] is not null"]),
        ("if(x > 0.5, if(x > 0.7, double('nan'), 0), 1)", ["(f <= 0.5 or null)", "f > 0.5"]),
    ],
)
def test_a_segment_holds_the_rows_that_its_rule_names(trial, feature, rules):
    df = trial.withColumns({"f": F.expr(feature), "uplift": (F.col("x") > 0.5).cast("double")})
    segments = evaluate(df, feature_cols=pd.Index(["f"])).segments
    assert segments["rule"].tolist() == rules and segments["predicted"].tolist() == [1, 0]


def test_a_flat_score_has_no_segments(trial):
    df = trial.withColumns({"f": F.floor(F.col("x") * 4), "uplift": F.lit(0.1)})
    result = evaluate(df, feature_cols=["f"])
    assert result.segments is None and "the same score" in result.verdict


@pytest.mark.usefixtures("either_ansi")
def test_odd_names_work_when_used_and_when_merely_present(trial):
    names = {"id": "the `id`", "x": "Größe.cm", "treatment": "arm {0}", "outcome": "a b", "uplift": "s'"}
    df = trial.withColumn("o.`", F.lit("x" * 200)).toDF(*names.values(), "o.`")
    result = evaluate(df, "ARM {0}", "a b", score_col="s'", id_col="the `id`", value="Größe.cm")
    assert result.beats_random and json.dumps(result.to_dict(), allow_nan=False)
    audience = allocate(train_test_split(df)[1], 0.1, budget=10, score_col="s'")
    assert audience.filter("action = 'treatment'").count() == 100


def test_a_repeated_id_with_several_scores_still_fills_the_budget(spark):
    rows = spark.range(60).selectExpr("1 AS person", "id AS visit", "2D + id % 3 AS uplift")
    treated = allocate(rows, 1, budget=30, id_col="person").filter("action = 'treatment'")
    assert dict(treated.groupBy("uplift").count().collect()) == {4: 20, 3: 10}


@pytest.mark.parametrize(
    "call",
    [
        lambda df: train_test_split(df.withColumn("loaded", F.current_timestamp())),
        lambda df: allocate(df.withColumn("loaded", F.current_timestamp()), 0.1, budget=5),
        lambda df: allocate(df.withColumn("uplift", F.expr("rand(1) * unix_micros(now())")), 1, 1, 5, "id"),
        lambda df: check_experiment(
            df.withColumn("treatment", new_arm_each_read()), control=0, feature_cols=["x"]
        ),
    ],
    ids=["split", "allocate", "a score", "an arm that the scan did not see"],
)
def test_a_source_that_changes_is_refused(trial, call):
    with pytest.raises(InputError, match="not deterministic"):
        call(trial)


def test_no_rows_is_an_error_only_where_something_must_be_estimated(trial):
    empty = trial.filter("id < 0")
    assert allocate(empty, 0.1, budget=5).count() == train_test_split(empty)[0].count() == 0
    with pytest.raises(InputError, match="no rows"):
        evaluate(empty, feature_cols=["x"])


def test_an_error_in_scoring_comes_as_a_sentence(trial):
    df = trial.drop("uplift").withColumn("v", F.array("x", "x"))
    model = UpliftTree(feature_cols=["v"], adjust=False, prune=False, max_depth=1).fit(df)
    with pytest.raises(InputError, match="has a row of 1 values"):
        allocate(model.transform(df.withColumn("v", F.array("x"))), 0.1)


@pytest.mark.parametrize(
    "call",
    [
        evaluate,
        check_experiment,
        train_test_split,
        UpliftEvaluator().evaluate,
        lambda df: allocate(df, 1),
        lambda df: rank_features(df, ["x"]),
    ],
)
def test_what_is_no_table_is_refused(call):
    with pytest.raises(InputError, match="is not a table"):
        call(np.zeros((3, 2)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda df: evaluate(df, score_col=["uplift"]), "by its name"),
        (lambda df: evaluate(df, feature_cols="x"), "must be a list"),
        (lambda df: check_experiment(df, id_col=["id", "x"]), "id_col must be text"),
        (lambda df: train_test_split(df, id_col=["id", "x"]), "id_col must be text"),
        (lambda df: allocate(df, 1, score_col=F.col("x")), "by its name"),
        (lambda df: allocate(df, pd.Series({"a": 1, "b": 2})), "cost must be a number"),
        (lambda df: UpliftEvaluator(k="30%"), "k must be a number"),
        (lambda df: train_test_split(df.select("x", F.col("id").alias("X"))), "cannot tell the columns"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(trial, call, message):
    with pytest.raises(InputError, match=message):
        call(trial)
