import numpy as np
import pandas as pd
import pytest
from evaluation_rows import as_rows, measured
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score
from sklift.metrics import qini_auc_score, uplift_at_k, uplift_auc_score

from spark_uplift.bins.blocks import Block
from spark_uplift.evaluation.delta_method import Confidence, Figure
from spark_uplift.evaluation.policies import Policies
from spark_uplift.evaluation.score_bins import BIN_SHARE, Keys, fine_bins
from spark_uplift.numerics.rank_keys import rank_keys, scores_of

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

OUTCOME = np.array([1, 0, 1, 1, 0, 0, 1, 0, 0, 1, 0, 0])
ARM = np.array([1, 0, 1, 0, 1, 0, 1, 0, 1, 1, 0, 1])


def trial(n, seed=0, share=0.5):
    rng = np.random.default_rng(seed)
    x, arm = rng.random(n), (rng.random(n) < share).astype(int)
    return x, arm, (rng.random(n) < 0.2 + 0.2 * x + arm * (0.4 * x - 0.1)).astype(int)


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
@pytest.mark.parametrize(
    ("score", "auuc", "qini"),
    [
        (np.arange(12, 0, -1), 0.1773618538, 0.1230661041),
        (np.repeat([3, 2, 1], 4), 0.1925133690, 0.0675105485),
    ],
)
def test_areas_match_the_published_vectors(score, auuc, qini, order):
    values = measured(score[order], ARM[order], OUTCOME[order]).metrics()["value"]
    assert (values["auuc"], values["qini"]) == pytest.approx((auuc, qini), abs=1e-9)


@given(
    st.integers(0, 10**6), st.sampled_from([3, 30, 10**6]), st.sampled_from([0.15, 0.5, 0.9]), st.booleans()
)
def test_areas_match_scikit_uplift(seed, n_scores, share, flipped):
    x, arm, outcome = trial(200, seed, share)
    score, outcome = np.floor(x * n_scores), 1 - outcome if flipped else outcome
    values = measured(score, arm, outcome).metrics()["value"]
    assert values["qini"] == pytest.approx(qini_auc_score(outcome, score, arm), abs=1e-9)
    assert values["auuc"] == pytest.approx(uplift_auc_score(outcome, score, arm), abs=1e-9)


def test_other_metrics_match_their_definitions():
    x, arm, y = trial(20_000, share=0.7)
    measures = measured(x, arm, y)
    values, (control, treated) = measures.metrics()["value"], (y[arm == a].mean() for a in (0, 1))
    aucs = [roc_auc_score(y[arm == a], x[arm == a]) for a in (0, 1)]
    criteo = (
        treated * (1 - treated) * aucs[1] - control * (1 - control) * aucs[0] + (treated**2 - control**2) / 2
    )
    assert values["criteo_auuc"] == pytest.approx(criteo, abs=1e-12)

    robust = np.where(arm, (y - treated) / arm.mean(), (control - y) / (1 - arm.mean()))[np.argsort(-x)]
    assert values["autoc"] == pytest.approx((robust.cumsum() / np.arange(1, len(x) + 1)).mean(), abs=1e-4)

    curve = measures.curve()
    assert curve.at[30, "effect"] == pytest.approx(uplift_at_k(y, x, arm, "overall", 0.3), abs=1e-12)
    action = x >= np.quantile(x, 0.7)
    z = y * (action == arm) / np.where(arm, arm.mean(), 1 - arm.mean())
    assert curve.at[30, "response"] == pytest.approx(z.mean(), abs=0.004)
    assert curve["response"].iloc[[0, 100]].tolist() == pytest.approx([control, treated])


def test_the_average_effect_has_the_two_sample_interval():
    x, arm, y = trial(5000, share=0.8)
    effect = measured(x, arm, y).arm_table().iloc[1]
    welch = stats.ttest_ind(y[arm == 1], y[arm == 0], equal_var=False).confidence_interval()
    assert (effect["effect_lower"], effect["effect_upper"]) == pytest.approx(tuple(welch), abs=5e-5)


@pytest.mark.parametrize("freedom", [1, 2, 3, 8, 500])
def test_critical_values_are_students(freedom):
    figure = Figure(np.zeros(()), np.ones((1, 1)), {"products": np.full((1, 1, 1), freedom / (freedom + 2))})
    assert Confidence(0.95, freedom + 2).margin(figure) == pytest.approx(
        stats.t.isf(0.025, freedom), rel=2e-3
    )


def test_standard_errors_match_the_spread_over_draws():
    found = []
    for seed in range(150):
        x, arm, y = trial(1500, seed, 0.7)
        rival = x + np.random.default_rng(seed + 1000).normal(0, 0.3, len(x))
        measures = measured(x, arm, y, rival=rival)
        paired = measures.comparison().rename(columns={"difference": "value"}, index="paired {}".format)
        found.append(pd.concat([measures.metrics(), paired[["value", "lower", "upper"]]]))
    draws = pd.concat(found).groupby("metric")
    stated = (draws["upper"].mean() - draws["lower"].mean()) / 2 / 1.96
    assert (stated / draws["value"].std()).between(0.85, 1.17).all()


def test_copies_of_an_id_add_no_confidence():
    x, arm, y = trial(3000)
    once = measured(x, arm, y).metrics()
    copied = [np.tile(column, 5) for column in (x, arm, y)]
    clustered = measured(*copied, group=np.tile(np.arange(3000) % 512, 5)).metrics()
    assert clustered["value"].tolist() == pytest.approx(once["value"].tolist())
    assert (clustered["upper"] - clustered["lower"]).tolist() == pytest.approx(
        (once["upper"] - once["lower"]).tolist(), rel=0.1
    )


def test_weights_count_as_repeated_rows():
    x, arm, y = trial(900)
    times = np.arange(900) % 3
    repeated = measured(*(np.repeat(column, times) for column in (x, arm, y))).metrics()["value"]
    assert measured(x, arm, y, weight=times * 1.0).metrics()["value"].tolist() == pytest.approx(
        repeated.tolist()
    )


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1, 1e9), (1e9, 0)])
def test_figures_scale_and_shift_with_the_outcome(scale, shift):
    x, arm, y = trial(4000)
    y = y + np.random.default_rng(1).normal(0, 0.3, len(y))
    plain, moved = measured(x, arm, y), measured(x, arm, y * scale + shift)
    np.testing.assert_allclose(moved.metrics() / scale, plain.metrics(), atol=1e-6)
    assert moved.beats_random()


def test_known_propensities_remove_confounding():
    rng = np.random.default_rng(0)
    x = rng.random(40_000)
    chance = 0.1 + 0.8 * x
    arm = rng.random(len(x)) < chance
    y = 5 * x + arm + rng.normal(size=len(x))
    naive, weighted = measured(-x, arm, y), measured(-x, arm, y, propensity=np.where(arm, chance, 1 - chance))
    assert naive.score_balance() < 1e-9 and naive.arm_table().at["1", "effect"] > 2
    assert weighted.score_balance() > 0.01 and not weighted.beats_random()
    assert weighted.arm_table().at["1", "effect"] == pytest.approx(1, abs=0.08)


def test_several_arms_are_judged_by_the_one_offered():
    rng = np.random.default_rng(0)
    x, arm = rng.uniform(-1, 1, 60_000), rng.choice(3, 60_000, p=[0.2, 0.2, 0.6])
    y = np.choose(arm, [0 * x, x, -x]) + rng.normal(0, 0.3, len(x))
    offer = np.where(x > 0, 1, 2)
    measures = measured(np.abs(x), arm, y, score_offer=offer)
    assert Policies(measures).table()["gain"].tolist() == pytest.approx([0, 0, 0, 0.5, 0], abs=0.02)
    assert measures.curve().at[20, "effect"] == pytest.approx(0.9, abs=0.03)
    assert measures.score_balance() > 0.01


@pytest.mark.parametrize(
    "change",
    [
        lambda x, arm, y: (0 * x, arm, y),
        lambda x, arm, y: (x, arm, 0 * y),
        lambda x, arm, y: (x, arm, 0 * y + 0.1),
        lambda x, arm, y: (x, arm, arm),
        lambda x, arm, y: (x[:2], [0, 1], [0, 1]),
    ],
    ids=["one score", "no events", "one outcome", "outcome is the arm", "two rows"],
)
def test_degenerate_input_is_finite_and_finds_nothing(change):
    measures = measured(*change(*trial(2000)))
    for table in (measures.metrics(), measures.curve(), Policies(measures).table(), measures.deciles()):
        assert np.isfinite(table.select_dtypes("number")).all(axis=None)
    assert not measures.beats_random()


def test_a_decile_that_lacks_an_arm_joins_its_neighbour():
    x, arm, y = trial(1000)
    deciles = measured(x, np.where(x > 0.75, 1, arm), y).deciles()
    assert deciles.at[0, "share"] == pytest.approx(0.3)
    assert deciles["control_rows"].min() >= 2 and deciles["share"].sum() == pytest.approx(1)


def awkward_scores(n):
    rng = np.random.default_rng(3)
    x = rng.random(n)
    return {
        "smooth": x - 0.5,
        "narrow with outliers": np.where(x < 0.95, 1 + x * 1e-9, x * 1e6),
        "heavy ties": np.where(rng.random(n) < 0.6, np.round(x, 1), x),
    }, x


@pytest.mark.parametrize("kind", ["smooth", "narrow with outliers", "heavy ties"])
def test_pooling_a_large_table_stays_within_its_bound(kind, monkeypatch):
    scores, x = awkward_scores(150_000)
    rng = np.random.default_rng(0)
    arm = rng.random(len(x)) < 0.85
    y = rng.random(len(x)) < 0.1 + 0.2 * x * arm
    monkeypatch.setattr("spark_uplift.evaluation.score_bins.EXACT_ROWS", 0)
    rows = Block.unlabelled(arm, y, extra={"key": rank_keys(scores[kind])})
    bins = fine_bins(as_rows(rows, 3), Keys(("key",)))
    assert (np.bincount(bins.index(rows.extra["key"])) == bins.rows).all()
    assert bins.pooled.any() and bins.rows[bins.pooled].max() <= BIN_SHARE * len(x)

    exact, pooled, other = (measured(scores[kind], arm, y, n_blocks) for n_blocks in (None, 3, 4))
    assert exact.qini_error_bound() == 0
    assert abs(pooled.areas["qini"].value - exact.areas["qini"].value) <= pooled.qini_error_bound() < 1e-3
    np.testing.assert_allclose(pooled.metrics(), other.metrics(), rtol=1e-10)
    np.testing.assert_allclose(pooled.metrics(), exact.metrics(), atol=1e-4)


def test_the_bound_holds_when_the_order_inside_bins_is_the_worst():
    rng = np.random.default_rng(0)
    arm, y = rng.integers(0, 2, (2, 100_000))
    score = 1 + np.arange(len(y)) // 8 / 2**14 + (y * (2 * arm - 1) + 1) / 2**45 + rng.random(len(y)) / 2**46
    exact, pooled = measured(score, arm, y), measured(score, arm, y, n_blocks=2)
    error = abs(pooled.areas["qini"].value - exact.areas["qini"].value)
    assert pooled.qini_error_bound() / 20 < error <= pooled.qini_error_bound()


@given(st.lists(st.floats(allow_nan=False), min_size=2))
def test_rank_keys_reverse_the_order_of_scores(values):
    values = np.sort(values)
    keys = rank_keys(values)
    assert ((keys[1:] < keys[:-1]) == (values[1:] > values[:-1])).all()
    assert (scores_of(keys) == values).all()
