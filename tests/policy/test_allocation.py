import pandas as pd
import pytest
from pyspark.sql import functions as F

from spark_uplift import InputError, allocate, evaluate


@pytest.fixture(scope="module")
def scored(spark):
    """As a model with two treatments would score 200 rows: mail gains id / 1000, and a call twice that."""
    gain = F.col("id") / 1000
    return spark.range(200).select(
        "id",
        F.lit("x").alias("odd.`name"),
        (2 * gain).alias("uplift"),
        F.create_map(F.lit("call"), 2 * gain, F.lit("mail"), gain).alias("arm_uplift"),
        F.create_map(
            F.lit("none"), F.lit(0.1), F.lit("call"), 0.1 + 2 * gain, F.lit("mail"), 0.1 + gain
        ).alias("arm_outcome"),
    )


def ids_by_action(df):
    return {row[0]: sorted(row[1]) for row in df.groupBy("action").agg(F.collect_list("id")).collect()}


def test_without_a_budget_each_row_gets_its_best_net_arm(scored):
    audience = allocate(scored, cost={"mail": 0.505, "call": 2.01}, value=10)
    assert audience.columns == [*scored.columns, "action", "net_gain"]
    expected = {"none": range(51), "mail": range(51, 151), "call": range(151, 200)}
    assert ids_by_action(audience) == {arm: list(ids) for arm, ids in expected.items()}


def test_the_cluster_and_the_driver_choose_one_audience_that_outlives_the_cache(scored, on_the_cluster):
    options = {"cost": {"mail": 0.5, "call": 1.5}, "value": 10, "budget": 100, "id_col": "id"}
    on_driver = ids_by_action(allocate(scored, **options))
    assert 99 < 0.5 * len(on_driver["mail"]) + 1.5 * len(on_driver["call"]) <= 100
    assert min(on_driver["call"]) > max(on_driver["mail"]) > max(on_driver["none"])
    on_the_cluster()
    audience = allocate(scored.repartition(3), **options)
    assert ids_by_action(audience) == on_driver


def test_a_treatment_that_never_pays_changes_nothing(spark):
    rows = spark.range(500).selectExpr(
        "id - 9 AS id", "id % 7 / 10 AS s", "id % 3 * 0.1 AS price", "-1 AS never"
    )
    options = {"cost": "price", "budget": 17.3, "id_col": "id"}
    alone = ids_by_action(allocate(rows, score_col={"mail": "s"}, **options))
    assert alone == ids_by_action(allocate(rows, score_col={"mail": "s", "call": "never"}, **options))
    assert 171 < sum((id + 9) % 3 for id in alone["mail"]) <= 173


def test_a_discount_costs_only_on_conversion(scored):
    # Mail nets 10 g - 5 (0.1 + g) and a call 20 g - 9 (0.1 + 2 g), where g is id / 1000.
    audience = allocate(scored, cost=0.001, value=10, conversion_cost={"mail": 5, "call": 9})
    assert ids_by_action(audience) == {"none": list(range(101)), "mail": list(range(101, 200))}


def test_identical_rows_with_no_id_still_fill_the_budget(spark):
    rows = spark.range(300).select(
        (F.col("id") % 3).alias("kind"), F.lit(1.0).alias("s"), F.lit(2).alias("price")
    )
    counts = [
        sorted(allocate(df, "price", 5, 301, score_col="s").groupBy("kind", "action").count().collect())
        for df in (rows, rows.repartition(3))
    ]
    assert counts[0] == counts[1]
    assert sum(row["count"] for row in counts[0] if row["action"] == "treatment") == 150
    assert sum(row["count"] for row in counts[0]) == 300


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"cost": {"mail": 1}}, "cost lacks 'call'"),
        (None, {"cost": {"mail": 1, "cal": 1}}, "Did you mean 'call'"),
        (None, {"cost": -1}, "cost must be finite and not negative"),
        (None, {"cost": 1, "budget": float("nan")}, "budget must be finite"),
        (("Action", "1"), {"cost": 1}, "already has a column 'Action'"),
        (
            ("price", "id - 3"),
            {"cost": "price", "budget": 5},
            "'price' is null, negative or not finite in 3 of 200",
        ),
        (("s", "nullif(id, 7)"), {"cost": 1, "score_col": "s"}, "'s' is null, NaN or infinite in 1 of 200"),
    ],
)
def test_bad_input_is_named(scored, change, options, message):
    with pytest.raises(InputError, match=message):
        allocate(scored.withColumn(change[0], F.expr(change[1])) if change else scored, **options)


@pytest.mark.parametrize("as_text", [False, True])
def test_an_uplift_that_was_edited_is_refused_until_one_of_the_two_is_chosen(as_text):
    effects = [{"mail": 0.1 * i, "call": 0.3} for i in range(40)]
    scored = pd.DataFrame({"arm_uplift": effects, "uplift": [max(own.values()) for own in effects]})
    scored = scored.assign(treatment=["none", "mail", "call", "none"] * 10, outcome=range(40))
    scored = scored.assign(arm_uplift=[str(own).replace("'", '"') for own in effects]) if as_text else scored
    expected = allocate(scored.astype({"uplift": "float32"}), 0.35).action
    assert expected.tolist() == ["control"] * 4 + ["mail"] * 36
    edited = scored.assign(uplift=scored.uplift.where(scored.index > 6, 0))
    for call in (
        lambda df: allocate(df, 0.35),
        lambda df: allocate(df, 0.35, budget=2),
        lambda df: evaluate(df, control="none"),
    ):
        with pytest.raises(
            InputError, match=r"not the greatest effect in 'arm_uplift' in 7 of 40 rows.*score_col"
        ):
            call(edited)
    assert allocate(edited, 0.35, score_col="arm_uplift").action.equals(expected)
    assert (
        evaluate(edited, control="none", score_col="arm_uplift").qini == evaluate(scored, control="none").qini
    )
