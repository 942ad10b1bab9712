import json

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder, TrainValidationSplit
from pyspark.sql import functions as F
from sklift.metrics import qini_auc_score, uplift_auc_score

from spark_uplift import InputError, UpliftEvaluator, UpliftTree, allocate, check_experiment, evaluate
from spark_uplift.datasets import local

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
FEATURES = [f"x{i}" for i in range(1, 6)]


@pytest.fixture(scope="module")
def saved(spark, tmp_path_factory):
    def saved(frame):
        path = tmp_path_factory.mktemp("rows") / "rows.parquet"
        frame.to_parquet(path)
        return spark.read.parquet(str(path))

    return saved


@pytest.fixture(scope="module")
def campaign():
    """Mail helps the north since June by 2 and harms the south by 1. `opened` and `paid` follow it."""
    rng, n = np.random.default_rng(0), 6000
    region, mailed = rng.choice(["north", "south", "O'Brien <b>"], n), rng.random(n) < 0.7
    joined = pd.Timestamp("2024-05-27") + pd.to_timedelta(rng.integers(0, 10, n), "D")
    effect = 2.0 * ((region == "north") & (joined >= "2024-06-01")) - (region == "south")
    sales = 10 + mailed * effect + rng.normal(size=n)
    columns = {
        "a.region": region,
        "joined": joined.date,
        "arm": np.where(mailed, "mail", "none"),
        "sales": sales,
    }
    after = {"opened": mailed & (rng.random(n) < 0.5), "paid": sales + rng.normal(size=n)}
    return pd.DataFrame(
        {"person": np.arange(n), **columns, **after, "uplift": effect, "noise": rng.random(n)}
    )


def test_segments_profit_and_a_rival(campaign):
    options = {"feature_cols": ["a.region", "joined"], "compare_col": "noise", "value": 2, "cost": 1}
    result = evaluate(campaign, "ARM", "sales", "none", **options)
    assert result.beats_random and result.experiment.balanced and not result.experiment.adjusted
    assert result.comparison.at["qini", "lower"] > 0
    best, worst = result.segments.iloc[0], result.segments.iloc[-1]
    assert (best["rule"], best["finding"]) == ("a.region = 'north' and joined > 2024-05-31", "helped")
    assert (worst["rule"], worst["finding"]) == ("a.region = 'south'", "harmed")
    true_profit, model = 3 * (campaign["uplift"] == 2).sum(), result.policies.loc["model"]
    assert model["profit_lower"] < true_profit < model["profit_upper"]
    assert result.profit["profit"].max() == pytest.approx(model["profit"], rel=0.05)
    assert result.profit["budget"].iloc[-1] == pytest.approx(len(campaign))
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["beats_random"] is True


def test_actions_discounts_and_the_level_each_change_their_figures(saved, campaign):
    df = saved(campaign.assign(everyone="mail")).withColumn(
        "arm_outcome", F.create_map(F.lit("none"), F.lit(10.0), F.lit("mail"), 10 + F.col("uplift"))
    )
    plain = evaluate(df, "arm", "sales", "none", cost=0, adjust=False)
    options = {"action_col": "everyone", "conversion_cost": 0.1, "interval": 0.5, "adjust": False}
    changed = evaluate(df, "arm", "sales", "none", **options)
    everyone = plain.policies.loc["everybody: mail"]
    assert plain.policies.at["model", "response"] > everyone["response"] + 0.2
    assert changed.policies.at["model", "response"] == pytest.approx(everyone["response"])
    discounts = 0.1 * len(campaign) * everyone["response"]
    assert changed.policies.at["model", "profit"] == pytest.approx(everyone["profit"] - discounts)
    assert np.ptp(changed.qini_interval) / np.ptp(plain.qini_interval) == pytest.approx(
        0.674 / 1.96, rel=0.01
    )


def test_a_models_weights_and_propensities_carry_over_to_its_evaluation(saved):
    rows = local("nie_wager", 3000, setup="D")
    rows["w"] = 1 + 9.0 * (rows.true_uplift > 0)
    roles = {"weight_col": "w", "propensity_col": "propensity"}
    tree = UpliftTree(feature_cols=FEATURES, max_depth=1, adjust=False, interval=0.9, **roles)
    scored = tree.fit(saved(rows[:1000])).transform(saved(rows[1000:]))
    expected = evaluate(scored.withMetadata("uplift", {}), adjust=False, **roles).policies
    pd.testing.assert_frame_equal(evaluate(scored, adjust=False).policies, expected)
    unweighted = evaluate(scored.drop("w"), adjust=False).policies
    assert unweighted.at["everybody: 1", "gain"] < expected.at["everybody: 1", "gain"] - 0.3
    other = scored.withColumn("other", (F.col("id") % 5 == 0).cast("int"))
    assert evaluate(other, "other", adjust=False).experiment.arms["rows"].tolist() == [1600, 400]
    cautious = allocate(scored, cost=0, score_col="uplift_lower")
    assert {row.action for row in cautious.collect()} <= {"0", "1"}


def test_the_cluster_gives_the_figures_of_one_process(saved, campaign, on_the_cluster):
    df = saved(campaign.assign(uplift=campaign["uplift"] + campaign["noise"].round(1)))
    options = {"control": "none", "feature_cols": ["a.region"], "id_col": "person", "cost": 0.5}
    on_driver = evaluate(df.toPandas(), "arm", "sales", **options)
    on_the_cluster()
    on_cluster = evaluate(df.repartition(3), "arm", "sales", **options)
    for table in ("metrics", "curve", "deciles", "policies", "profit", "calibration"):
        pd.testing.assert_frame_equal(getattr(on_cluster, table), getattr(on_driver, table), atol=1e-7)
    assert set(on_cluster.segments["rule"]) == set(on_driver.segments["rule"])


def test_hillstrom_matches_scikit_uplift_and_its_other_outcomes_raise_no_doubt(real_data):
    path = str(real_data / "hillstrom.csv")
    rows = pd.read_csv(path).query("segment != 'Mens E-Mail'")
    treated, results = (rows["segment"] != "No E-Mail").astype(int), {}
    for score, ordered in (("womens", rows.sort_values(["visit", "segment"])), ("history", rows)):
        result = results[score] = evaluate(ordered, "segment", "visit", "No E-Mail", score)
        assert result.qini == pytest.approx(qini_auc_score(rows["visit"], rows[score], treated), abs=1e-9)
        assert result.auuc == pytest.approx(uplift_auc_score(rows["visit"], rows[score], treated), abs=1e-9)
    assert results["womens"].beats_random


def test_confounding_gives_no_confident_wrong_verdict():
    """In this design everybody has the same effect, and x2 + x3 sets the chance of treatment."""
    rows = local("nie_wager", 12_000, setup="C")
    df = rows.assign(uplift=-rows["x2"] - rows["x3"], unrelated=-rows["x1"])
    for score, sign in (("uplift", "the score predicts the arm"), ("unrelated", "the arms differ in")):
        assert evaluate(df, score_col=score, adjust=False).beats_random
        bare = evaluate(df, score_col=score)
        assert not bare.beats_random and sign in bare.verdict and not bare.experiment.adjusted
    adjusted = evaluate(df, feature_cols=FEATURES)
    assert adjusted.experiment.adjusted and not adjusted.beats_random
    assert adjusted.experiment.arms.at["1", "effect"] == pytest.approx(1, abs=0.12)
    flat = df.assign(chance=0.5)
    assert "even when weighted by 'chance'" in evaluate(flat, propensity_col="chance").verdict


def test_a_model_supplies_its_roles_and_its_training_rows_are_noticed(saved):
    rows = local("logistic", 6000)
    features = [name for name in rows if name.startswith("x")]
    df = saved(rows.rename(columns={"outcome": "bought"}))
    model = UpliftTree(
        feature_cols=features, outcome_col="bought", max_depth=2, prune=False, adjust=False
    ).fit(df)
    with pytest.warns(UserWarning, match="trained on"):
        result = evaluate(model.transform(df))
    assert result.on_training_rows and "trained on" in result.to_html()
    assert len(result.experiment.balance) == len(features) and result.true_error["rmse"] < 0.3
    assert not evaluate(model.transform(df.filter("id > 100"))).on_training_rows


@pytest.mark.parametrize("tuner", [CrossValidator, TrainValidationSplit])
def test_tuning_picks_the_tree_that_ranks(saved, campaign, tuner):
    roles = {"treatment_col": "arm", "outcome_col": "sales", "control": "none"}
    tree = UpliftTree(feature_cols=["a.region"], adjust=False, prune=False, **roles)
    grid = ParamGridBuilder().addGrid(tree.getParam("max_depth"), [0, 2]).build()
    folds = {"numFolds": 2} if tuner is CrossValidator else {}
    tuning = tuner(
        estimator=tree, estimatorParamMaps=grid, evaluator=UpliftEvaluator(adjust=False), seed=1, **folds
    )
    assert len(tuning.fit(saved(campaign.drop(columns="uplift"))).bestModel.segments()) == 3


def test_the_evaluator_is_saved_and_agrees_with_evaluate(saved, campaign, tmp_path):
    UpliftEvaluator(
        metric="uplift_at_k", k=0.1, treatment_col="arm", outcome_col="sales", control="none"
    ).save(str(tmp_path / "evaluator"))
    evaluator, df = UpliftEvaluator.load(str(tmp_path / "evaluator")), saved(campaign)
    result = evaluate(df, "arm", "sales", "none", adjust=False)
    assert evaluator.evaluate(df) == pytest.approx(result.uplift_at(0.1).value)
    assert evaluator.isLargerBetter() and not UpliftEvaluator(metric="mse").isLargerBetter()
    with pytest.raises(InputError, match="Did you mean 'qini'"):
        UpliftEvaluator(metric="quini")


def test_check_experiment_finds_imbalance_and_repeated_ids(saved, campaign):
    df = saved(campaign.assign(person=np.minimum(campaign["person"], 5990)))
    features = ["a.region", "joined", "opened"]
    check = check_experiment(df, "arm", "sales", "none", feature_cols=features, id_col="person", adjust=False)
    by_arm = campaign.groupby("arm")["sales"]
    assert check.arms["rows"].to_dict() == by_arm.size().to_dict()
    assert check.arms.at["mail", "effect"] == pytest.approx(by_arm.mean()["mail"] - by_arm.mean()["none"])
    assert check.balance["balanced"].to_dict() == {"opened": False, "joined": True, "a.region": True}
    assert check.ids == (5991, 1, 1) and "more than one arm" in str(check)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ("if(person = 5, double('nan'), uplift)", {}, "'uplift' is null, NaN or infinite in 1 of 6,000"),
        ("arm", {}, "must hold numbers"),
        ("uplift", {"score_col": "sales"}, "cannot be the score_col"),
        ("uplift", {"feature_cols": ["sales"]}, "cannot be a feature"),
        ("uplift", {"interval": 95}, "from 0.5 to 0.9999"),
        ("uplift", {"action_col": "a.region"}, "does not name an arm"),
    ],
)
def test_bad_input_is_named(saved, campaign, change, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(saved(campaign).withColumn("uplift", F.expr(change)), "arm", "sales", "none", **options)


def test_a_source_that_changes_between_reads_is_refused(saved, campaign):
    @F.udf("boolean")
    def unpredictable(_):
        import random

        return random.random() < 0.5

    with pytest.raises(InputError, match="not deterministic"):
        evaluate(saved(campaign).filter(unpredictable("person")), "arm", "sales", "none")
