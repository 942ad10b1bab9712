import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import support
from local_ranking import ranked
from scipy import optimize, special, stats

from spark_uplift import InputError, rank_features
from spark_uplift.cli.main import main
from spark_uplift.datasets import local, logistic
from spark_uplift.evaluation.feature_ranking.filters import _tested

FILTERS = ["causal", "f", "lr", "kl", "ed", "chi2"]
ALL_36, UPLIFT_FEATURES = [f"x{i}" for i in range(1, 37)], {f"x{i}" for i in range(11, 17)}


def experiment(n_arms=2, n=3000, seed=0):
    frame, random = support.mixed(n, seed, n_arms, binary=True), np.random.default_rng(seed + 1)
    return frame.assign(x5=frame.x1 + random.normal(size=n), x6=random.exponential(size=n), x7=frame.x2 > 0)


def designs(frame, name, order):
    """The designs without and with the interaction."""
    x = frame[name]
    if x.dtype == object:
        basis = pd.get_dummies(x, dummy_na=True).to_numpy(float)
    else:
        x = (x - x.mean()) / x.std()
        basis = np.column_stack([x.isna(), *(x.pow(k).where(x.notna(), 0) for k in range(order + 1))])
    arms = pd.get_dummies(frame.treatment).to_numpy(float)
    return np.hstack([basis, arms]), np.hstack([basis * arm[:, None] for arm in arms.T])


def orthonormal(design):
    left, sizes, _ = np.linalg.svd(design, full_matrices=False)
    return left[:, sizes > 1e-9 * sizes[0]]


def deviance(design, y):
    def loss(beta):
        score = design @ beta
        return np.sum(np.logaddexp(0, score) - y * score), design.T @ (special.expit(score) - y)

    return 2 * optimize.minimize(loss, np.zeros(design.shape[1]), jac=True, options={"gtol": 1e-8}).fun


@pytest.mark.parametrize(("n_arms", "order"), [(2, 1), (2, 2), (3, 3)])
def test_f_and_lr_equal_regressions_on_the_rows(n_arms, order):
    frame = experiment(n_arms)
    f, lr, y = ranked(frame, "f", order), ranked(frame, "lr", order), frame.outcome.to_numpy()
    for name in f.index:
        shared, apart = map(orthonormal, designs(frame, name, order))
        freedom = apart.shape[1] - shared.shape[1]
        before, after = (y @ y - np.sum((y @ design) ** 2) for design in (shared, apart))
        assert f.freedom[name] == lr.freedom[name] == freedom
        assert f.score[name] == pytest.approx(
            (before - after) / freedom / (after / (len(y) - apart.shape[1]))
        )
        slack = 1e-5 if frame[name].nunique() < 255 else 1e-3 if order == 1 else 0.2
        assert lr.score[name] == pytest.approx(deviance(shared, y) - deviance(apart, y), abs=slack)


@pytest.mark.parametrize("method", ["kl", "ed", "chi2"])
def test_divergences_equal_their_definitions(method):
    def divergence(rows):
        q, *rates = ([1 - rate, rate] for rate in rows.groupby("treatment").outcome.mean())
        gaps = (np.array(rates) - q) ** 2
        return np.sum({"kl": special.rel_entr(rates, q), "ed": gaps, "chi2": gaps / q}[method])

    frame = experiment(3, 6000)
    for name, score in ranked(frame, method).score.items():
        bins = pd.qcut(frame[name], 10, labels=False) if frame[name].nunique() > 10 else frame[name]
        within = sum(len(rows) * divergence(rows) for _, rows in frame.groupby(bins, dropna=False)) / len(
            frame
        )
        assert score == pytest.approx(within - divergence(frame), rel=1e-9)


@pytest.mark.parametrize(
    ("method", "theirs", "order", "slack"),
    [("f", "F", 1, 1e-9), ("f", "F", 3, 1e-9), ("lr", "LR", 1, 1e-4), ("lr", "LR", 3, 1e-2)]
    + [(method, theirs, 1, 1e-9) for method, theirs in [("kl", "KL"), ("ed", "ED"), ("chi2", "Chi")]],
)
@pytest.mark.parametrize("n", [307, 10_000])
def test_the_filters_agree_with_causalml(method, theirs, order, slack, n):
    frame = local("logistic", n)[[*ALL_36[7:19], "treatment", "outcome"]]
    recorded = json.loads(Path(__file__).with_name("causalml_scores.json").read_text())["scores"]
    wanted = pd.Series(recorded[f"{theirs}, order {order}, {n} rows"])
    assert (ranked(frame, method, order).score[wanted.index] - wanted).abs().max() < slack * wanted.max()


@pytest.mark.parametrize("method", ["causal", "kl", "ed", "chi2"])
def test_the_uplift_features_lead_for_the_bin_filters(method):
    assert set(ranked(local("logistic", 50_000), method, batch_rows=10_000).index[:6]) == UPLIFT_FEATURES


def test_the_uplift_features_lead_for_the_forest():
    ranking = rank_features(local("logistic", 20_000), ALL_36, method="forest", num_trees=60, max_depth=8)
    assert list(ranking) == ["feature", "score"] and set(ranking.feature[:6]) == UPLIFT_FEATURES


@pytest.mark.parametrize("outcome", ["rare", "uneven noise", "skewed"])
def test_the_default_score_is_standard_normal_where_the_effect_is_constant(outcome):
    random, n = np.random.default_rng(0), 6000
    risk, treatment = random.random(n), 1 * (random.random(n) < 0.8)
    y = {
        "rare": random.random(n) < 0.01 + 0.01 * treatment,
        "uneven noise": random.normal(9 * risk + treatment, 1 + 9 * risk * (1 - treatment)),
        "skewed": random.lognormal(0, 1.5, n) + treatment,
    }[outcome]
    columns = {f"x{i}": risk * (i % 2) + random.normal(0, 0.1, n) for i in range(40)}
    columns |= {f"x_text{i}": random.integers(0, 60, n).astype(str).astype(object) for i in range(20)}
    scores = ranked(
        pd.DataFrame(columns | {"treatment": treatment, "outcome": y}), "causal", batch_rows=n
    ).score
    assert -0.8 < scores.mean() < 0.3 and 0.6 < scores.std() < 1.5 and scores.max() < 3.5


@pytest.mark.parametrize("freedom", [1, 9, 200])
@pytest.mark.parametrize("z", [0.0, 2.0, 6.0, 25.0])
def test_z_is_the_normal_deviate_of_a_chi_square(freedom, z):
    assert _tested(stats.chi2.isf(stats.norm.sf(z), freedom), freedom).z == pytest.approx(
        z, abs=0.45 / freedom**0.5
    )


def test_the_default_score_ignores_row_order():
    frame = experiment()
    pd.testing.assert_frame_equal(ranked(frame.sort_values("x5"), "causal", 1, 411), ranked(frame, "causal"))


@pytest.mark.parametrize("method", FILTERS[1:])
def test_scores_ignore_row_order_and_the_features_origins(method):
    frame = experiment()
    moved = frame.sort_values("x5").assign(
        x6=lambda rows: rows.x6 * 1e3 + 1e9, x2=lambda rows: rows.x2 + 10**15
    )
    if method == "f":
        moved["outcome"] = moved.outcome * 50 + 1e9
    pd.testing.assert_frame_equal(ranked(moved, method, 3, 411), ranked(frame, method, 3), rtol=1e-5)


@pytest.mark.parametrize("method", FILTERS)
def test_features_that_say_nothing_score_zero(method):
    frame = experiment().assign(x_same=0.1, x_null=np.nan, x_word="a")
    frame["x_infinite"] = frame.x5.fillna(np.inf)
    scores = ranked(frame, method, 2).score
    assert np.isfinite(scores).all() and (scores[["x_same", "x_null", "x_word"]] == 0).all()
    assert ranked(frame.assign(outcome=0), method).score.tolist() == pytest.approx([0] * len(scores))


@pytest.mark.parametrize("method", ["causal", "f", "lr"])
def test_spark_gives_the_same_ranking(spark, method):
    frame = experiment(3)
    df, wanted = spark.createDataFrame(frame).repartition(5), ranked(frame, method)
    found = rank_features(df, sorted(wanted.index), control=0, method=method.upper())
    pd.testing.assert_frame_equal(found.set_index("feature"), wanted)


def test_n_bins_sets_the_degrees_of_freedom():
    df = experiment()
    assert [rank_features(df, ["x6"], n_bins=n).freedom[0] for n in (3, 8)] == [2, 7]


def test_a_table_too_large_to_collect_is_ranked_with_arrays_and_dates(spark):
    columns = ["array(x1, x11) AS pair", "date_add(date'2024-01-01', int(x14 * 30)) AS day", "x20"]
    df = logistic(spark, 160_000).selectExpr(*columns, "treatment", "outcome")
    ranking = rank_features(df, ["x20", "pair", "day"], method="kl")
    assert set(ranking.feature[:2]) == {"pair[1]", "day"} and len(ranking) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "kll"}, "Did you mean 'kl'"),
        ({"order": 4}, "order must be from 1 to 3"),
        ({"n_bins": 1}, "n_bins must be from 2"),
        ({"nbins": 5}, "Did you mean 'n_bins'"),
        ({"propensity_col": "p", "method": "f"}, "use method='causal'"),
        ({"max_depth": 3}, "use method='forest'"),
        ({"method": "kl"}, "needs an outcome of 0 and 1, but column 'outcome'"),
        ({"feature_cols": ["outcome"]}, "cannot be a feature"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        rank_features(support.mixed(50), **{"feature_cols": ["x1"]} | options)


def test_the_command_prints_and_writes_the_ranking(tmp_path, capsys):
    frame = support.mixed(2000)
    frame.to_parquet(tmp_path / "in.parquet")
    words = f"--input {tmp_path}/in.parquet --output {tmp_path}/ranks.csv --summary {tmp_path}/summary.json"
    assert main(["rank-features", *words.split(), "--feature-cols", "x1,x2,x3,x4", "--top", "2"]) == 0
    wanted, printed = ranked(frame, "causal"), capsys.readouterr().out
    assert [name in printed for name in wanted.index] == [True, True, False, False]
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "ranks.csv", index_col="feature"), wanted)
    assert (
        json.loads((tmp_path / "summary.json").read_text())["result"]["features"][0]["feature"]
        == wanted.index[0]
    )
