"""A campaign with limits and a holdout, and the experiment that it makes."""

import numpy as np
import pandas as pd
import pytest

from spark_uplift import InputError, UpliftTree, allocate, evaluate
from spark_uplift.cli.main import main

SCORES = {"score_col": {"mail": "mail", "call": "call"}, "control": "none"}
COST = {"mail": 1, "call": 2}


@pytest.fixture(scope="module")
def customers():
    """Nothing pays in kind 0, a mail does in kind 1, and a call in kind 2."""
    kind = np.arange(9000) % 3
    scores = {"mail": np.array([0, 3, 0.5])[kind], "call": np.array([0, 1, 7])[kind]}
    return pd.DataFrame({"id": range(9000), "kind": kind, "market": ["uk", "de"] * 4500, **scores})


@pytest.mark.parametrize("id_col", ["id", None])
@pytest.mark.parametrize("max_rows", [None, {"call": 2000}])
def test_held_out_rows_are_a_random_share_and_spend_nothing(customers, id_col, max_rows):
    rows = customers if id_col else customers.drop(columns="id")
    audience = allocate(rows, COST, 1, 5500, id_col, max_rows=max_rows, holdout=0.2, **SCORES)
    held, planned = audience.held_out, audience.planned_action
    assert audience.action.map(COST).sum() == 5500
    assert (audience.action == planned.mask(held, "none")).all() and not audience.net_gain[held].any()
    np.testing.assert_allclose(held.groupby(planned).mean(), 0.2, atol=0.05)
    assert (audience.action_probability == np.where(planned == "none", 1, np.where(held, 0.2, 0.8))).all()


def test_an_id_keeps_its_side_whatever_the_scores_until_the_seed_changes(customers):
    def held(rows, **options):
        return allocate(rows, COST, id_col="id", holdout=0.5, **SCORES, **options).held_out

    assert held(customers[:500].assign(mail=9)).equals(held(customers)[:500])
    assert (held(customers) == held(customers, seed=1)).mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "market", "budget": 5}, "Give both"),
        ({"budget": {"uk": 5}}, "Give both"),
        (
            {"by": "market", "budget": {"uk": 5, "fr": 1}},
            "'market' has a value without a budget in 4,500 of 9,000",
        ),
        ({"by": "kind", "budget": {"uk": 5}}, "not distinct values of column 'kind'"),
        ({"max_rows": {"cal": 5}}, "Did you mean 'call'"),
        ({"max_rows": 0.5}, "whole number"),
        ({"holdout": 10}, "share below 1"),
    ],
)
def test_bad_limits_are_named(customers, options, message):
    with pytest.raises(InputError, match=message):
        allocate(customers, COST, **SCORES, **options)


def test_the_command_takes_every_limit(customers, tmp_path):
    customers.to_csv(tmp_path / "in.csv", index=False)
    words = f"allocate --input {tmp_path}/in.csv --output {tmp_path}/out.csv --score-col call --cost 2 --id-col id"
    assert main(f"{words} --by market --budget uk=100,de=5000 --max-rows 1000 --holdout 0.1".split()) == 0
    options = {"by": "market", "max_rows": 1000, "holdout": 0.1, "score_col": "call"}
    expected = allocate(customers, 2, 1, {"uk": 100, "de": 5000}, "id", **options)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), expected, check_dtype=False)
    treated = expected[expected.action != "control"]
    assert len(treated) == 1000 and (treated.market == "uk").sum() <= 50


@pytest.mark.parametrize("id_col", ["id", None])
def test_spark_chooses_the_same_audience(spark, customers, id_col):
    rows = customers[:600] if id_col else customers[:600].drop(columns="id")
    options = {"budget": {"uk": 101, "de": 250}, "by": "market", "id_col": id_col, **SCORES}
    options |= {"max_rows": {"call": 90}, "holdout": 0.1} if id_col else {}
    found, expected = (allocate(table, COST, **options) for table in (spark.createDataFrame(rows), rows))
    assert sorted(map(tuple, found.collect())) == sorted(expected.itertuples(index=False, name=None))


@pytest.mark.filterwarnings("ignore:Overlap is poor")
def test_the_campaign_feeds_back_into_evaluate_and_fit(customers):
    """The kinds differ far more than the treatments do, so comparing arms across kinds would be far off."""
    audience = allocate(customers, COST, id_col="id", holdout=0.2, **SCORES)
    effect = audience.mail * (audience.action == "mail") + audience.call * (audience.action == "call")
    audience["outcome"] = np.random.default_rng(0).normal(20 * audience.kind + effect)
    roles = {"treatment_col": "action", "propensity_col": "action_probability"}
    result = evaluate(audience, cost=COST, **roles, **SCORES)
    assert result.gain_interval[0] < 0.99 * 3000 * (2 + 5) < result.gain_interval[1] * 1.01
    model = UpliftTree(feature_cols=["kind"], control="none", **roles).fit(audience)
    scores = model.predict(pd.DataFrame({"kind": [0, 1, 2]}))
    assert scores.best_arm.tolist() == ["none", "mail", "call"] and "Confounding" not in str(model.notes)
    np.testing.assert_allclose(scores.uplift[1:], [3, 7], atol=0.3)
    with pytest.raises(InputError, match="lack its column 'planned_action'"):
        evaluate(audience.drop(columns="planned_action"), **roles, **SCORES)


def test_an_earlier_experiments_arms_are_not_taken_for_the_campaigns(customers):
    random = np.random.default_rng(0)
    audience = allocate(customers, 1, id_col="id", holdout=0.2, score_col={1: "mail"}, control=0)
    audience["treatment"] = random.integers(2, size=len(audience))
    audience["outcome"] = random.normal(3 * (audience.action == "1"))
    options = {"score_col": "mail", "cost": 1, "control": 0}
    with pytest.raises(InputError, match="Set treatment_col to 'action'"):
        evaluate(audience, **options)
    assert evaluate(audience, "action", **options).recommendation == "target"
    assert evaluate(audience, "treatment", **options).recommendation == "treat_none"
    renamed = audience.assign(treatment=audience.action)
    assert evaluate(renamed, propensity_col="action_probability", **options).recommendation == "target"


def test_features_that_chose_the_plan_are_no_sign_against_chance():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.normal(size=4000), "z": random.normal(size=4000)})
    audience = allocate(rows.assign(mail=2, call=2 + 2 * (rows.x > 0.6)), COST, holdout=0.2, **SCORES)
    effect = audience.mail * (audience.action == "mail") + audience.call * (audience.action == "call")
    audience["outcome"] = random.normal(audience.z + effect)
    result = evaluate(audience, cost=COST, feature_cols=["x", "z"], **SCORES)
    truth = audience.planned_action.map({"mail": 1, "call": 2}).sum()
    assert result.recommendation == "target" and result.gain_over_blanket == pytest.approx(truth, rel=0.1)
    audience["opened"] = random.normal(audience.action != "none")
    with pytest.raises(InputError, match=r"predicted from .*'opened'"):
        evaluate(audience, cost=COST, feature_cols=["x", "z", "opened"], **SCORES)
