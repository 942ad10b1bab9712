"""Experiments in which the plain difference between the arms is wrong."""

import duckdb
import numpy as np
import pandas as pd
import pytest
import support
from scipy.special import expit

from spark_uplift import InputError, UpliftTree, allocate, check_experiment, evaluate, load, rank_features
from spark_uplift.adjustment import rows as adjusted_rows
from spark_uplift.models.archive import to_bytes

pytestmark = pytest.mark.filterwarnings("ignore:Overlap is poor")
every_kind = pytest.mark.parametrize("kind", ["tree", "forest", "boosting"])


def fit(kind, frame, **options):
    return getattr(support, kind)(frame, control=0, **({"num_trees": 40} if kind != "tree" else {}) | options)


def check(frame, **options):
    return check_experiment(
        frame, control=0, feature_cols=[name for name in frame if name[0] == "x"], **options
    )


def table(random, arm, mean, noise=1.0, **columns):
    x = random.normal(size=len(arm))
    return pd.DataFrame({"x1": x, **columns, "treatment": arm * 1, "outcome": random.normal(mean + x, noise)})


def coast_without_one_arm(n=9000):
    """Arm 2 is the better one, but was never offered on the coast, where sales are higher."""
    random = np.random.default_rng(0)
    coast = random.random(n) < 0.4
    arm = random.integers(3 - coast)
    mean = 6 * coast + np.choose(arm, [0, 0.5 + 1.5 * coast, 3])
    return table(random, arm, mean, x_area=np.where(coast, "coast", "inland"))


def branches(n=24_000, n_branches=900):
    """The busier a branch, the more of its customers it treats. Nothing has an effect."""
    random = np.random.default_rng(1)
    branch = random.integers(n_branches, size=n)
    busy = random.normal(size=n_branches)[branch]
    return table(random, random.random(n) < expit(busy), busy, x_branch=branch.astype(str))


def roll_out(n=12_000):
    """More rows are treated each week, and sales rise each week anyway. The effect is 1."""
    random = np.random.default_rng(2)
    week = random.integers(8, size=n)
    treated = random.random(n) < 0.04 + 0.08 * week
    return table(
        random, treated, week + treated, week=pd.Timestamp("2025-01-06") + pd.to_timedelta(7 * week, "D")
    )


def test_an_average_is_over_the_rows_that_could_get_either_arm():
    frame = coast_without_one_arm()
    result, inland = check(frame), (frame.x_area == "inland").sum()
    assert result.arms.effect.tolist() == pytest.approx([0, 0.5 + 1.5 * 0.4, 3], abs=0.08)
    assert result.arms.rows_compared.tolist() == pytest.approx([len(frame), len(frame), inland], abs=10)
    assert f"{len(frame) - result.arms.rows_compared['2']:,} rows" in result.notes[1]
    # The control's rows on the coast are no evidence about arm 2.
    alone = check(frame[frame.x_area == "inland"].assign(outcome=lambda rows: rows.outcome - rows.x1)).arms
    widths = [(arms.effect_upper - arms.effect_lower)["2"] for arms in (result.arms, alone)]
    assert widths[0] == pytest.approx(widths[1], rel=0.1)


@every_kind
def test_an_arm_is_never_chosen_where_it_was_never_offered(kind, tmp_path):
    frame = coast_without_one_arm()
    fit(kind, frame).save(tmp_path / "model")
    scored = (model := load(tmp_path / "model")).transform(frame)
    effects = pd.DataFrame(scored.arm_uplift.tolist()).groupby(frame.x_area).mean()
    assert [*effects["1"], effects["2"]["inland"]] == pytest.approx([2, 0.5, 3], abs=0.15)
    wanted = np.where(frame.x_area == "coast", "1", "2")
    assert (scored.best_arm == wanted).all()
    assert (allocate(scored, cost=0.1).action == wanted).all()
    assert not (allocate(scored, cost=0.1, budget=500).action[wanted == "1"] == "2").any()
    assert (duckdb.sql(model.to_sql("frame", "duckdb")).df().best_arm == wanted).all()
    explained = model.explain(frame.head(50))
    totals = explained.uplift_base + [sum(row.values()) for row in explained.contributions]
    np.testing.assert_allclose(totals, scored.uplift.head(50), atol=1e-9)


def test_a_tree_prints_no_effect_for_an_arm_that_a_leaf_never_had():
    assert str(fit("tree", coast_without_one_arm())).count("no rows") == 1


def test_evaluation_judges_each_offer_where_it_could_be_made():
    frame = coast_without_one_arm(18_000)
    policies = evaluate(fit("tree", frame[::2]).transform(frame[1::2])).policies
    gains = policies.gain[["everybody: 1", "everybody: 2", "model"]]
    assert gains.tolist() == pytest.approx([1.1, 0.6 * 3, 0.4 * 2 + 0.6 * 3], abs=0.1)
    assert policies.treated["everybody: 2"] == pytest.approx(0.6, abs=0.02)


@every_kind
def test_rows_that_were_never_treated_are_left_alone(kind):
    frame = coast_without_one_arm().query("treatment != 1").assign(treatment=lambda rows: rows.treatment // 2)
    with pytest.warns(UserWarning, match=r"Overlap is poor.*'x_area'"):
        scores = fit(kind, frame).predict(frame)
    assert scores.uplift.mean() == pytest.approx(3, abs=0.1)
    assert ((scores.best_arm == "1") == (frame.x_area == "inland")).all()


@pytest.mark.parametrize("kind", ["forest", "boosting"])
def test_far_from_the_treated_rows_an_effect_goes_on_in_a_line(kind):
    random = np.random.default_rng(8)
    income = random.gamma(1.5, 10, 5000)
    treated, effect = random.random(5000) < expit(2 - income / 2), 6 - 0.5 * income
    frame = table(random, treated, 0, x_income=income)
    frame["outcome"] = (2 + 0.8 * income + treated * effect) * random.gamma(2, 0.5, 5000)
    scores = fit(kind, frame).predict(frame)
    assert np.sqrt(np.mean((scores.uplift - effect) ** 2)) < 0.5 * effect.std()
    assert (scores.best_arm[income > 25] == "0").all()


@every_kind
def test_a_confounder_with_more_levels_than_bins_is_corrected_for(kind):
    assert np.abs(fit(kind, frame := branches()).predict(frame).uplift).max() < 0.05


def test_fixed_effects_give_the_regression_with_a_dummy_for_each_level():
    frame = branches(6000, 600).assign(x1=0.0)
    within = frame[["treatment", "outcome"]] - frame.groupby("x_branch")[["treatment", "outcome"]].transform(
        "mean"
    )
    slope = within.treatment @ within.outcome / (within.treatment @ within.treatment)
    model = fit("tree", frame.rename(columns={"x_branch": "branch"}), adjust_cols=["branch"])
    assert model.segments().uplift.item() == pytest.approx(slope, abs=0.004)


def test_matched_pairs_get_the_paired_interval():
    random, pair = np.random.default_rng(3), np.arange(3000) // 2
    frame = pd.DataFrame({"pair": pair.astype(str), "treatment": np.arange(3000) % 2})
    frame["outcome"] = random.normal(3 * random.normal(size=1500)[pair] + frame.treatment)
    gaps = np.diff(frame.outcome)[::2]
    found = check_experiment(frame, adjust_cols=["pair"]).arms.loc["1"]
    assert found.effect == pytest.approx(gaps.mean(), abs=0.005)
    assert found.effect_upper - found.effect == pytest.approx(1.96 * gaps.std() / 1500**0.5, rel=0.1)


@every_kind
def test_a_column_that_is_adjusted_for_is_not_needed_to_score(kind):
    model = fit(kind, frame := roll_out(), adjust_cols=["week"], randomized=True)
    assert [feature.name for feature in model.features] == ["x1"]
    scores = model.predict(frame[["x1"]])
    assert np.abs(scores.uplift - 1).max() < 0.1
    assert np.mean([row["0"] for row in scores.arm_outcome]) == pytest.approx(4, abs=0.8)


def test_evaluation_adjusts_for_what_the_model_did_or_gives_no_verdict():
    frame = roll_out()
    scored = fit("tree", frame[::2], adjust_cols=["week"]).transform(frame[1::2])
    effect = evaluate(scored).experiment.arms.loc["1"]
    assert effect.effect_lower < 1 < effect.effect_upper < 1.2 and effect.plain_effect > 2.5
    assert "adjusted for 'week'" in evaluate(scored.drop(columns="week")).doubt


def test_two_columns_are_adjusted_for_together():
    random, n = np.random.default_rng(4), 30_000
    shop, day = random.integers(400, size=n), random.integers(300, size=n)
    both = random.normal(size=400)[shop] + random.normal(size=300)[day]
    frame = table(random, random.random(n) < expit(0.7 * both), 2 * both, shop=shop, day=day)
    found = check(frame, adjust_cols=["shop", "day"]).arms.loc["1"]
    assert found.plain_effect > 2 and found.effect_lower < 0 < found.effect_upper < 0.08


def test_chances_that_were_set_for_each_shop_on_each_day_are_corrected_for():
    random, n = np.random.default_rng(9), 16_000
    shop, day = random.integers(100, size=n), random.integers(8, size=n)
    both = random.normal(size=(100, 8))[shop, day]
    frame = table(random, random.random(n) < expit(both), 2 * both, shop=shop, day=day)
    found = check(frame, adjust_cols=["shop", "day"], randomized=True).arms.loc["1"]
    assert found.plain_effect > 1 and abs(found.effect) < 0.06


def test_amounts_and_times_are_not_taken_for_levels():
    random, n = np.random.default_rng(10), 10_000
    spend, second = (
        (random.random(n) < 0.08) * random.integers(1, 50_000, n),
        random.integers(100_000, size=n),
    )
    treated = random.random(n) < 0.1 + 0.5 * second / 100_000
    frame = table(random, treated, second / 20_000 + 5 * treated * (spend > 0), spend=spend, second=second)
    found = check(frame, adjust_cols=["spend", "second"]).arms.loc["1"]
    assert found.rows_compared == n and found.effect == pytest.approx(0.4, abs=0.12)


def one_arm_in_each_area(n=12_000):
    random = np.random.default_rng(11)
    east, x = random.random(n) < 0.5, random.normal(size=n)
    arm = random.integers(2, size=n) * np.where(east, 1, 2)
    return table(
        random, arm, np.choose(arm, [0, 1, 3 * (x > 0)]), x_side=x, x_area=np.where(east, "east", "west")
    )


def test_one_arm_s_varying_effect_does_not_leak_into_another_s():
    frame = one_arm_in_each_area()
    effects = pd.DataFrame(fit("tree", frame).predict(frame).arm_uplift.tolist())
    means = effects.groupby([frame.x_area, frame.x_side > 0]).mean()
    assert [*means["1"]["east"], *means["2"]["west"]] == pytest.approx([1, 1, 0, 3], abs=0.13)
    with pytest.raises(InputError, match="only some of the rows"):
        fit("tree", frame.assign(outcome=frame.outcome > 1), criterion="kl")


def test_an_offer_that_could_not_be_made_earns_nothing():
    frame = one_arm_in_each_area().assign(first=1.0, second=0.0)
    result = evaluate(frame, control=0, score_col={1: "first", 2: "second"}, adjust_cols=["x_area"], value=1)
    assert result.policies.profit["model"] == pytest.approx(len(frame) / 2, rel=0.1)
    assert result.profit.profit.iloc[-1] == pytest.approx(len(frame) / 2, rel=0.1)


def test_scores_that_have_lost_their_model_s_facts_name_what_was_not_adjusted_for(tmp_path):
    frame = roll_out().assign(treatment=lambda rows: rows.treatment * (1 + rows.index % 2))
    fit("tree", frame[:6000], adjust_cols=["week"]).transform(frame[6000:]).to_csv(
        tmp_path / "scores.csv", index=False
    )
    with pytest.warns(UserWarning, match=r"differ in 'week'.*adjust_cols"):
        evaluate(scored := pd.read_csv(tmp_path / "scores.csv"), control=0)
    assert set(allocate(scored, cost=0.1).action) <= {"1", "2"}


def test_given_propensities_are_held_to_balance_adjust_cols():
    frame = roll_out().assign(outcome=lambda rows: rows.outcome > 4)
    frame["chance"] = np.where(frame.treatment, 0.32, 0.68)
    options = {"adjust_cols": ["week"], "propensity_col": "chance"}
    assert "differ in 'week', even when weighted" in check(frame, **options).notes[0]
    assert len(fit("tree", frame, criterion="kl", **options).features) == 1


def test_a_feature_that_follows_the_treatment_is_refused_or_shown_for_what_it_does():
    random = np.random.default_rng(5)
    treated, keen = random.random(6000) < 0.5, random.normal(size=6000)
    frame = table(random, treated, keen + treated, x_clicks=random.normal(keen + 2 * treated, 0.6))
    for refuses in (check, lambda *rows, **options: fit("forest", *rows, **options)):
        with pytest.raises(InputError, match="predicted from 'x_clicks'"):
            refuses(frame, randomized=True)
    result = check(frame)
    plain = frame.groupby("treatment").outcome.mean().diff()[1]
    assert result.arms.plain_effect["1"] == pytest.approx(plain) and result.arms.effect["1"] < 0
    for note in (result.notes[0], fit("tree", frame).notes[0]):
        assert "'x_clicks'" in note and f"{plain:+.2f}" in note


def test_randomized_allows_only_adjust_cols_to_predict_the_arm():
    frame = roll_out().rename(columns={"week": "x_week"})
    with pytest.raises(InputError, match=r"'x_week'.*add it to adjust_cols"):
        fit("tree", frame, randomized=True)
    assert check(frame, adjust_cols=["x_week"], randomized=True).arms.effect["1"] == pytest.approx(1, abs=0.1)
    with pytest.raises(InputError, match="'x_branch'"):
        check(branches(), randomized=True)


def test_a_column_that_settles_the_arm_is_refused():
    frame = branches(4000, 40)
    frame["treatment"] = frame.x_branch.astype(int) % 2
    with pytest.raises(InputError, match=r"determined by 'x_branch'.*id_col"):
        fit("tree", frame)


def test_the_bias_falls_as_the_rows_grow_past_what_one_task_holds(monkeypatch):
    monkeypatch.setattr(adjusted_rows, "_SHARD_BYTES", 16 << 20)
    random = np.random.default_rng(6)
    x = random.uniform(-2, 2, (240_000, 4))
    ripple = np.cos(2 * x[:, 0]) * np.sin(3 * x[:, 1]) + np.sin(x[:, 2] * x[:, 3] * 2)
    frame = pd.DataFrame(x).add_prefix("x")
    frame = frame.assign(treatment=1 * (random.random(len(x)) < expit(ripple)), outcome=random.normal(ripple))
    few, many = (check(rows).arms.loc["1"] for rows in (frame[:8000], frame))
    assert many.plain_effect > 0.5 and abs(many.effect) < min(0.025, abs(few.effect))


def test_ranking_is_not_misled_by_a_confounder():
    random, n = np.random.default_rng(7), 12_000
    hidden, real = random.normal(size=(2, n))
    side = random.integers(2, size=n)  # It turns the confounding round, and so looks like a modifier.
    treated = random.random(n) < expit(hidden * (2 * side - 1))
    frame = table(
        random, treated, 2 * hidden + 0.3 * treated * real, x_hidden=hidden, x_real=real, x_side=side
    )
    names = ["x1", "x_hidden", "x_real", "x_side"]
    assert rank_features(frame, names, adjust=False).feature[0] == "x_side"
    scores = rank_features(frame, names).set_index("feature").score
    assert scores["x_real"] > 6 and scores.drop("x_real").max() < 3
    with pytest.raises(InputError, match=r"needs randomized arms.*'x_hidden'"):
        rank_features(frame.query("x_side == 1"), names, method="f")


def troubled():
    frame = coast_without_one_arm(6000).assign(
        x_branch=branches(6000, 400).x_branch, week=roll_out(6000).week
    )
    frame = frame[(frame.treatment > 0) | (frame.index % 5 >= 4 * (frame.x_branch.astype(int) % 2))]
    return frame.assign(outcome=frame.outcome.mask(frame.index == frame.index[5], 1e7))


@every_kind
def test_every_step_gives_the_same_model_in_any_order_and_blocks(kind):
    frame, options = troubled(), {"adjust_cols": ["week"]}
    scattered = fit(kind, frame.sample(frac=1, random_state=0), batch_rows=900, scattered=True, **options)
    assert to_bytes(scattered) == to_bytes(model := fit(kind, frame, **options))
    assert model.tried and all(word in " ".join(model.notes) for word in ("x_branch", "x_area", "extreme"))


def test_every_step_runs_on_spark(spark):
    frame, options = (
        troubled(),
        {"feature_cols": ["x1", "x_area", "x_branch"], "adjust_cols": ["week"], "control": 0},
    )
    frame["week"] = frame.week.dt.date
    rows = spark.createDataFrame(frame).repartition(3)
    model = UpliftTree(**options, execution="cluster").fit(rows)
    assert to_bytes(model.local) == to_bytes(UpliftTree(**options).fit(frame).local)
    pd.testing.assert_frame_equal(
        check_experiment(rows, **options).arms, check_experiment(frame, **options).arms
    )
    chosen = allocate(model.transform(rows), cost=0.0).filter("x_area = 'coast'").select("action").distinct()
    assert [row.action for row in chosen.collect()] == ["1"]
