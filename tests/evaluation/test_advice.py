"""The recommendation, prices, the outcome's direction and scores made out of fold."""

import json

import numpy as np
import pandas as pd
import pytest
from evaluation_rows import measured
from hypothesis import given
from hypothesis import strategies as st

from spark_uplift import (
    InputError,
    PolicyTree,
    UpliftEvaluator,
    UpliftTree,
    allocate,
    check_experiment,
    evaluate,
    rank_features,
)
from spark_uplift.evaluation.policies import Policies

PRICES = {"cost": {1: 0.2, 2: 1.5}, "score_col": {1: "small", 2: "large"}, "control": 0}


def campaign(effect, n=6000, seed=0):
    """The score is x, whatever the effect is."""
    rng = np.random.default_rng(seed)
    x, arm = rng.uniform(-1, 1, n), rng.integers(0, 2, n)
    outcome = (rng.random(n) < 0.4 + arm * effect(x)).astype(int)
    return pd.DataFrame({"x": x, "treatment": arm, "outcome": outcome, "uplift": 0.3 * x})


@pytest.fixture(scope="module")
def coupons():
    """The large coupon always does more, but earns more only where z is high."""
    rng, n = np.random.default_rng(0), 12_000
    x, z, arm = rng.normal(size=n), rng.normal(size=n), rng.integers(0, 3, n)
    effects = np.stack([0 * x, 0.5 + 0.3 * x, 1.4 + 1.4 * (z > 0.5)])
    outcome = effects[arm, np.arange(n)] + rng.normal(0, 0.5, n)
    columns = {"x": x, "z": z, "treatment": arm, "outcome": outcome, "spent": np.array([0, 0.2, 1.5])[arm]}
    return pd.DataFrame(columns | {"small": effects[1], "large": effects[2], "id": np.arange(n)})


@pytest.mark.parametrize(
    ("effect", "prices", "recommendation", "blanket", "opening"),
    [
        (lambda x: 0.3 * x + 0.1, {}, "target", "1", "Target: treat the 50% of rows"),
        (lambda x: 0.1 + 0 * x, {}, "treat_all", "1", "Treat everyone. It pays"),
        (lambda x: 0.2 + 0.1 * x, {"value": 1, "cost": 0.01}, "treat_all", "1", "Treat everyone."),
        (lambda x: 0.05 * x - 0.1, {}, "treat_none", "0", "Treat nobody."),
        (lambda x: 0.1 * x, {"value": 1, "cost": 0.2}, "treat_none", "0", "Treat nobody. It does not pay"),
        (lambda x: 0 * x, {}, "undecided", None, "Undecided: gather more data."),
    ],
)
def test_the_recommendation_follows_the_truth(effect, prices, recommendation, blanket, opening):
    rows = campaign(effect)
    result = evaluate(rows, **prices)
    assert result.recommendation == recommendation and blanket in (result.best_blanket, None)
    assert result.verdict.startswith(opening) and str(result).startswith(opening.partition(". ")[0])
    assert (result.gain_interval[0] > 0) == (recommendation == "target")
    net, treated = effect(rows.x) - prices.get("cost", 0), rows.uplift > prices.get("cost", 0)
    truth = ((net * treated).mean() - max(net.mean(), 0)) * (len(rows) if prices else 1)
    assert result.gain_over_blanket == pytest.approx(truth, abs=np.ptp(result.gain_interval))
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["recommendation"] == recommendation


def test_the_gain_is_the_effect_on_the_rows_that_the_two_policies_treat_differently():
    rows = campaign(lambda x: 0.3 * x + 0.1)
    spared = rows[rows.x <= 0].groupby("treatment").outcome
    share, result = (rows.x <= 0).mean(), evaluate(rows)
    assert result.gain_over_blanket == pytest.approx(-share * spared.mean().diff()[1])
    error = share * np.sqrt((spared.var() / spared.size()).sum())
    assert np.ptp(result.gain_interval) == pytest.approx(2 * 1.96 * error, rel=0.02)


@given(st.integers(0, 10**6), st.integers(2, 5), st.sampled_from([None, 3]))
def test_the_gain_matches_inverse_propensity_weighting_by_hand(seed, n_arms, n_blocks):
    rng, n = np.random.default_rng(seed), 600
    chances = rng.dirichlet(np.full(n_arms, 10), n)
    arm = (rng.random((n, 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    score, offer, weight = rng.normal(size=n), rng.integers(1, n_arms, n), rng.uniform(0.5, 2, n)
    outcome, chance = rng.normal(size=n_arms)[arm] + rng.normal(size=n), chances[np.arange(n), arm]
    advice = Policies(
        measured(score, arm, outcome, n_blocks, weight, propensity=chance, score_offer=offer)
    ).advice

    def mean(rows):
        return np.average(outcome[rows], weights=(weight / chance)[rows])

    action, best = offer * (score > 0), np.argmax([mean(arm == own) for own in range(n_arms)])
    differs = action != best
    gain = np.average(differs, weights=weight) * (
        mean(differs & (arm == action)) - mean(differs & (arm == best))
    )
    assert advice.best_blanket == best and advice.gain.value == pytest.approx(gain)
    assert advice.gain.lower <= advice.gain.value <= advice.gain.upper


def test_the_luckiest_of_many_equal_arms_does_not_spoil_the_interval():
    """Every policy is worth the same, so the best-looking blanket one leads by chance alone."""
    covered = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        arm, offer = rng.integers(0, 13, 4000), rng.integers(1, 13, 4000)
        measures = measured(np.ones(4000), arm, rng.normal(size=4000), score_offer=offer)
        gain = Policies(measures).advice.gain
        covered += gain.lower <= 0 <= gain.upper
    assert covered >= 27


def test_sparing_a_few_rows_without_events_is_no_proof_that_targeting_pays():
    rows = campaign(lambda x: 0.1 + 0 * x).assign(uplift=lambda rows: 0.1 * (rows.index >= 60))
    for outcome in (rows.outcome, rows.outcome * (rows.x + 2)):
        quiet = rows.assign(outcome=outcome * (rows.index >= 60))
        assert evaluate(quiet, cost=0.02).recommendation == "treat_all"
    many = rows.assign(uplift=0.1 * (rows.x > 0), outcome=rows.outcome * (rows.x > 0))
    assert evaluate(many, cost=0.02).recommendation == "target"


def test_a_blanket_effect_that_another_column_explains_is_not_advised():
    rng = np.random.default_rng(0)
    wealth = rng.normal(size=4000)
    rows = pd.DataFrame({"wealth": wealth, "treatment": rng.random(4000) < 0.5 + 0.2 * np.sign(wealth)})
    rows = rows.assign(outcome=wealth + rng.normal(size=4000), uplift=1.0)
    assert evaluate(rows, adjust=False).recommendation == "treat_all"
    assert (result := evaluate(rows)).recommendation == "undecided" and "'wealth'" in result.doubt


def test_hillstrom_says_that_the_men_s_e_mail_pays(real_data):
    rows = pd.read_csv(real_data / "hillstrom.csv")
    roles = {"treatment_col": "segment", "outcome_col": "visit", "control": "No E-Mail"}
    model = UpliftTree(feature_cols=["recency", "history", "mens", "womens"], **roles).fit(rows[::2])
    result = evaluate(model.transform(rows[1::2]), value=4, cost=0.1)
    assert (result.recommendation, result.best_blanket) == ("treat_all", "Mens E-Mail")
    assert result.verdict.startswith("Give everyone “Mens E-Mail”. It pays")


@pytest.mark.parametrize("id_col", [None, "id"])
def test_the_profit_curve_is_what_allocate_earns(coupons, id_col):
    result = evaluate(coupons, id_col=id_col, **PRICES)
    columns = ["profit", "profit_lower", "profit_upper"]
    for point in result.profit.iloc[[20, 70, 100, 101]].itertuples():
        audience = allocate(coupons, budget=point.budget + 1e-6, **PRICES)
        earned = evaluate(audience, action_col="action", id_col=id_col, **PRICES).policies.loc["model"]
        assert earned[columns].tolist() == pytest.approx(
            [getattr(point, name) for name in columns], rel=0.005
        )
        assert earned["treated"] == pytest.approx(point.fraction, abs=0.002)
    assert result.profit.iloc[-1][columns].tolist() == pytest.approx(
        result.policies.loc["model", columns].tolist()
    )


def test_with_prices_the_advice_is_by_net_gain(coupons):
    result = evaluate(coupons, feature_cols=["x", "z"], **PRICES)
    assert result.recommendation == "target" and set(result.segments["treatment"]) >= {"1", "2"}
    assert result.segments.iloc[0][["treatment", "net_finding"]].tolist() == ["2", "pays"]
    assert result.segments.at[0, "net_gain"] == pytest.approx(1.3, abs=0.06)
    nets = {"1": coupons.small - 0.2, "2": coupons.large - 1.5}
    dealt = sum(result.actions[arm] * net.sum() for arm, net in nets.items())
    assert result.policies.at["random", "profit"] == pytest.approx(dealt, rel=0.06)
    assert dealt < 0.6 * result.policies.at["model", "profit"]
    dear = evaluate(coupons, feature_cols=["x", "z"], **PRICES | {"cost": 5})
    assert dear.recommendation == "treat_none" and set(dear.segments["treatment"]) == {"0"}
    assert set(dear.segments["net_finding"]) == {"loses"} and not dear.profit["profit"].any()


def test_a_recorded_cost_is_refused(coupons):
    with pytest.raises(InputError, match=r"'spent' .* records what each row's own arm cost"):
        evaluate(coupons, **PRICES | {"cost": "spent"})


def test_actions_need_no_score_and_a_rival_s_policy_is_paired(coupons):
    audience = allocate(coupons, **PRICES)
    ruled = evaluate(audience, action_col="action", cost=PRICES["cost"], control=0)
    scored = evaluate(coupons.assign(never=0.0), compare_col={1: "small", 2: "never"}, **PRICES)
    assert (ruled.recommendation, ruled.calibration) == ("target", None)
    assert ruled.gain_interval == pytest.approx(scored.gain_interval)
    truth = (np.maximum(coupons.large - 1.5, 0) - np.maximum(coupons.small - 0.2, 0)).clip(0).sum()
    assert scored.comparison.at["profit", "difference"] == pytest.approx(truth, rel=0.05)
    assert scored.comparison.at["profit", "score"] == scored.policies.at["model", "profit"]


def test_a_policy_tree_s_actions_are_found_by_themselves():
    rows = campaign(lambda x: 0.3 * x + 0.1).drop(columns="uplift")
    rules = PolicyTree(feature_cols=["x"], cost=0.1, max_depth=1).fit(rows[::2])
    result = evaluate(rules.transform(rows[1::2]), cost=0.1)
    assert (result.recommendation, result.action_col) == ("target", "action")


@pytest.mark.parametrize(("slope", "offset"), [(1, 0), (0.5, 0.1)])
def test_calibration_finds_the_line(slope, offset):
    line = evaluate(campaign(lambda x: offset + slope * 0.3 * x, 20_000)).calibration
    assert ((line["lower"] < [slope, offset]) & (line["upper"] > [slope, offset])).all()
    assert (line["upper"] - line["lower"] < [0.2, 0.04]).all()


@pytest.mark.parametrize("prices", [{}, {"value": 3, "cost": 0.2}])
@pytest.mark.parametrize("scale", [1, 2.5])
def test_an_outcome_to_lower_is_the_mirror_of_one_to_raise(prices, scale):
    kept = campaign(lambda x: 0.3 * x + 0.1).assign(outcome=lambda rows: scale * rows.outcome)
    kept["true_uplift"] = scale * (kept.uplift + 0.1)
    lost = kept.assign(outcome=scale - kept.outcome, uplift=-kept.uplift, true_uplift=-kept.true_uplift)
    up, down = evaluate(kept, **prices), evaluate(lost, higher_is_better=False, **prices)
    assert (down.recommendation, down.best_blanket, down.beats_random) == ("target", "1", True)
    assert down.gain_interval == pytest.approx(up.gain_interval)
    pd.testing.assert_frame_equal(down.metrics, up.metrics)
    pd.testing.assert_frame_equal(*(own.policies.filter(regex="gain|profit") for own in (down, up)))
    np.testing.assert_allclose(down.policies.response, scale - up.policies.response)
    np.testing.assert_allclose(
        down.deciles[["predicted", "observed"]], -up.deciles[["predicted", "observed"]]
    )
    np.testing.assert_allclose(down.calibration.value, up.calibration.value * [1, -1])
    assert down.uplift_at(0.3).lower == pytest.approx(-up.uplift_at(0.3).upper)
    assert down.true_error == pytest.approx(up.true_error | {"bias": -up.true_error["bias"]})
    arm = check_experiment(lost, higher_is_better=False).arms.loc["1"]
    assert arm["finding"] == "helped" and arm["effect"] == pytest.approx(
        -up.experiment.arms.at["1", "effect"]
    )
    assert ("lower than" in down.verdict) == (not prices)


def test_a_model_s_scores_tell_their_direction_under_a_prefix_and_in_a_file(tmp_path):
    rows = campaign(lambda x: -0.3 * x).drop(columns="uplift").rename(columns={"outcome": "churn"})
    tree = UpliftTree(
        feature_cols=["x"], outcome_col="churn", higher_is_better=False, prefix="a_", adjust=False
    )
    scored = tree.fit(rows[::2]).transform(rows[1::2])
    scored.drop(columns=["a_arm_uplift", "a_arm_outcome"]).to_csv(tmp_path / "s.csv")
    for table in (scored, tmp_path / "s.csv"):
        result = evaluate(table, outcome_col="churn", score_col="a_uplift")
        assert result.recommendation == "target" and result.uplift_at(0.2).upper < 0
    assert UpliftEvaluator(score_col="a_uplift", metric="uplift_at_k").evaluate(scored) > 0.1
    assert rank_features(rows, ["x"], outcome_col="churn", higher_is_better=False).z[0] > 5
    with pytest.raises(InputError, match="where lower is better"):
        evaluate(scored.assign(stayed=1 - scored.churn), outcome_col="stayed", score_col="a_uplift")


def test_scores_made_out_of_fold_are_ranked_within_their_fold():
    rows = campaign(lambda x: 0.1 + 0 * x).assign(fold=lambda rows: rows.index % 20)
    others = [rows[rows.fold != fold].groupby("treatment").outcome.mean().diff()[1] for fold in range(20)]
    flat = rows.assign(uplift=np.take(others, rows.fold))
    assert evaluate(flat).qini_interval[1] < 0
    assert evaluate(flat, fold_col="fold").qini == 0

    rows = campaign(lambda x: 0.3 * x).assign(fold=lambda rows: rows.index % 4)
    shifted = rows.assign(uplift=rows.uplift * (1 + rows.fold) + rows.fold / 10)
    results = [evaluate(own, fold_col="fold", feature_cols=["x"], cost=0.01) for own in (rows, shifted)]
    assert results[0].beats_random and results[1].qini == pytest.approx(results[0].qini)
    assert results[0].segments[["treated_rows", "control_rows"]].to_numpy().sum() == len(rows) / 4


def test_out_of_fold_the_models_policy_has_the_interval_of_the_verdict():
    rows = campaign(lambda x: 0.3 * x).assign(fold=0)
    plain, folded = (evaluate(rows, cost=0.1, fold_col=name) for name in (None, "fold"))
    assert folded.best_blanket == "0"
    ends = ["profit_lower", "profit_upper"]
    assert folded.policies.loc["model", ends].tolist() == pytest.approx(folded.gain_interval)
    assert folded.profit[ends].iloc[-1].tolist() == pytest.approx(folded.gain_interval)
    before, after = (own.policies.profit_upper - own.policies.profit_lower for own in (plain, folded))
    assert (after / before).tolist()[1:] == pytest.approx([1, 2**0.5, 1])


@pytest.mark.parametrize(
    ("still_works", "options", "recommendation"),
    [(True, {}, "target"), (False, {"propensity_col": "action_probability"}, "treat_none")],
)
def test_a_campaign_with_a_holdout_is_judged_against_its_held_out_rows(
    coupons, still_works, options, recommendation
):
    customers = coupons.drop(columns=["treatment", "outcome"])
    sent = allocate(customers, budget=4000, holdout=0.2, **PRICES)
    effects = {"0": 0, "1": sent.small * still_works, "2": sent.large * still_works}
    noise = np.random.default_rng(1).normal(size=len(sent))
    sent["outcome"] = 3 * sent.z + noise + sum((sent.action == arm) * own for arm, own in effects.items())
    result = evaluate(sent, **PRICES, **options)
    assert (result.recommendation, result.best_blanket, result.doubt) == (recommendation, "0", None)
    truth = sum(
        ((sent.planned_action == str(arm)) * (effects[str(arm)] - cost)).sum()
        for arm, cost in PRICES["cost"].items()
    )
    assert result.gain_interval[0] < truth < result.gain_interval[1]
    assert check_experiment(sent, "action", control=0).arms.at["2", "effect"] == pytest.approx(
        2.8 * still_works, abs=0.3
    )
    with pytest.raises(InputError, match="cannot be the action_col"):
        evaluate(coupons, action_col="treatment", **PRICES)
