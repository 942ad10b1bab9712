from dataclasses import replace
from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
import pytest
import support
from drawn_models import drawn_ensemble, drawn_model
from hypothesis import given
from hypothesis import strategies as st

from spark_uplift import InputError, UpliftForest
from spark_uplift.bins.features import Binner, Feature, InputColumn
from spark_uplift.models.contributions import explainer_of
from spark_uplift.models.shapley import TreeShap
from spark_uplift.trees.routing import Ensemble

FEATURES = tuple(Feature(f"x{i}", f"x{i}", "integer", i == 0, (0, 1, 2, 3)) for i in range(6))
BINNER = Binner(tuple(InputColumn(f.name, f.kind, f.categorical) for f in FEATURES), FEATURES)
FITS = [support.tree, support.forest, support.boosting]
seeds = st.integers(0, 2**32)


def drawn_bins(seed, n_rows):
    return np.random.default_rng(seed).integers(0, 6, (len(FEATURES), n_rows), dtype=np.uint8)


def brute_force(ensemble, bins):
    """The mean [output] and the Shapley values [feature, row, output], from every coalition."""
    trees, n = ensemble.trees, len(bins)

    def worth(node, known):
        """The value when only some features are known, and the node's training rows."""
        if trees.is_leaf[node]:
            leaf = trees.leaf_number[node]
            return np.tile(ensemble.values[leaf], (bins.shape[1], 1)), ensemble.cover[leaf]
        (left, n_left), (right, n_right) = (worth(trees.left[node] + side, known) for side in (0, 1))
        if (feature := trees.nodes["feature"][node]) in known:
            return np.where(trees.right_bins(node)[bins[feature], None], right, left), n_left + n_right
        return (left * n_left + right * n_right) / (n_left + n_right), n_left + n_right

    coalitions = [frozenset(known) for size in range(n + 1) for known in combinations(range(n), size)]
    game = {known: sum(worth(root, known)[0] for root in trees.start[:-1]) for known in coalitions}
    shapley = [
        sum(
            (game[known | {i}] - game[known]) / (n * comb(n - 1, len(known)))
            for known in game
            if i not in known
        )
        for i in range(n)
    ]
    return game[frozenset()][0], np.array(shapley)


@pytest.mark.parametrize(("n_features", "depth"), [(1, 4), (2, 5), (6, 0), (6, 1), (6, 2), (6, 4), (6, 8)])
def test_tree_shap_equals_the_shapley_values_of_every_coalition(n_features, depth):
    random, bins = np.random.default_rng(depth), drawn_bins(0, 150)
    ensemble, mix = drawn_ensemble(random, FEATURES[:n_features], 3, depth, 2), random.normal(size=(2, 150))
    mean, wanted = brute_force(ensemble, bins)
    found, shap = np.zeros(bins.shape), TreeShap(ensemble)
    shap.add_to(found, bins, np.eye(2), mix)
    np.testing.assert_allclose(shap.expected, mean, atol=1e-12)
    np.testing.assert_allclose(found, (wanted * mix.T).sum(axis=2), atol=1e-12)


def test_a_trained_tree_gets_the_shapley_values_of_each_rows_best_treatment():
    frame = support.mixed(4000, n_arms=3)
    model, frame = support.tree(frame, control=0, max_depth=4, prune=False), frame.head(200)
    leaves = model.trees.is_leaf
    effects = Ensemble(
        model.trees, model.estimates.calibrated[leaves], model.estimates.rows[leaves].sum(axis=1)
    )
    mean, wanted = brute_force(effects, support.bins_of(model, frame))
    best, found = (
        pd.DataFrame(model.predict(frame).arm_uplift.tolist()).to_numpy().argmax(axis=1),
        model.explain(frame),
    )
    assert set(best) == {0, 1}
    np.testing.assert_allclose(found.uplift_base, mean[best], atol=1e-12)
    np.testing.assert_allclose(
        pd.DataFrame(found.contributions.tolist()).T, wanted[:, range(200), best], atol=1e-12
    )


def test_a_forest_with_even_weights_is_additive_and_gets_exact_shapley_values():
    model, bins = drawn_model("forest", BINNER, seed=1), drawn_bins(0, 20)
    values = model.leaves.values
    values[:, :2] = 0.3, 0.7
    _, wanted = brute_force(replace(model.leaves, values=values[:, 2:4] / (0.9, 2.1)), bins)
    np.testing.assert_allclose(explainer_of(model).explain(bins)[1], wanted @ (-1, 1), atol=1e-12)


def test_a_feature_that_only_moves_the_baseline_scales_a_relative_effect():
    """One feature is in the baseline and another in the relative effect: a game of two players."""
    random, bins = np.random.default_rng(0), drawn_bins(0, 50)
    baseline, relative = (drawn_ensemble(random, FEATURES[:1], 2, 2, width) for width in (1, 2))
    relative.trees.nodes["feature"][~relative.trees.is_leaf] = 1
    nothing = drawn_ensemble(random, FEATURES, 0, 0, 2)
    model = replace(
        drawn_model("log", BINNER, seed=1),
        baseline=baseline,
        absolute=nothing,
        relative=relative,
        t_learner_share=0,
    )
    s, s0 = np.exp(baseline.add_up(bins)[:, 0]), np.exp(brute_force(baseline, bins)[0][0])
    r, r0 = relative.add_up(bins) @ (-1, 1), brute_force(relative, bins)[0] @ (-1, 1)
    wanted = [(s * r - s0 * r + s * r0 - s0 * r0) / 2, (s * r - s * r0 + s0 * r - s0 * r0) / 2, 0 * s]
    np.testing.assert_allclose(explainer_of(model).explain(bins)[1][:3], wanted, atol=1e-9)


@given(
    st.sampled_from(["tree", "forest", "identity", "log", "logit"]),
    st.integers(2, 4),
    st.integers(0, 9),
    seeds,
)
def test_contributions_sum_to_the_uplift(kind, n_arms, depth, seed):
    model, bins = drawn_model(kind, BINNER, "abcd"[:n_arms], depth=depth, seed=seed), drawn_bins(seed, 140)
    base, contributions = explainer_of(model).explain(bins)
    np.testing.assert_allclose(
        base + contributions.sum(axis=0), model.formula().score(bins)["uplift"], atol=1e-9
    )


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("fit", FITS)
def test_the_effect_is_credited_and_the_baseline_is_not(fit, binary):
    random, n = np.random.default_rng(0), 12_000
    frame = pd.DataFrame(random.random((n, 3)), columns=["x_baseline", "x_effect", "x_noise"])
    frame["treatment"] = random.integers(2, size=n)
    step = 1.0 * (frame.x_effect > 0.5)
    mean = 0.05 + (0.6 if binary else 5) * frame.x_baseline + 0.3 * frame.treatment * step
    frame["outcome"] = 1.0 * (random.random(n) < mean) if binary else random.normal(mean, 0.5)
    model = fit(frame, **({"num_trees": 40} if fit is support.forest else {}))
    importances = model.feature_importances
    assert importances.sum() == pytest.approx(1) and importances["x_effect"] > 0.8

    explained = model.explain(frame.head(500))
    parts = pd.DataFrame(explained.contributions.tolist())
    np.testing.assert_allclose(
        explained.uplift_base + parts.sum(axis=1), model.predict(frame.head(500)).uplift, atol=1e-9
    )
    assert (parts.x_effect - 0.3 * (step.head(500) - 0.5)).abs().mean() < 0.04
    assert parts.x_baseline.abs().mean() < 0.03


def test_a_pandas_frame_keeps_its_rows_and_columns():
    model = drawn_model("forest", BINNER)
    frame = pd.DataFrame(drawn_bins(0, 5000).T, columns=[f.name for f in FEATURES], index=[7] * 5000)
    explained = model.explain(frame)
    pd.testing.assert_frame_equal(explained.drop(columns=["uplift_base", "contributions"]), frame)
    assert explained.contributions.iloc[-1] == model.explain(frame.tail(1)).contributions.iloc[0]
    assert model.explain(frame.head(0)).shape == (0, 8)
    with pytest.raises(InputError, match="already has a column"):
        model.explain(explained)


def test_spark_explains_as_pandas_does(spark):
    frame = support.mixed(1500, n_arms=3).rename(columns={"x3": "it's.a `name`"})
    frame["pair"] = frame[["x2", "x4"]].astype(float).to_numpy().tolist()
    df, features = spark.createDataFrame(frame), ["x1", "it's.a `name`", "pair"]
    model = UpliftForest(feature_cols=features, control=0, num_trees=8, adjust=False).fit(df)
    explained = model.explain(model.transform(df.repartition(3)))
    assert explained.dtypes[-2:] == [("uplift_base", "double"), ("contributions", "map<string,double>")]
    found = explained.orderBy("id").select("uplift", "uplift_base", "contributions").collect()
    assert [row.contributions for row in found] == [
        pytest.approx(c) for c in model.explain(frame).contributions
    ]
    assert set(found[0].contributions) == {*features[:2], "pair[0]", "pair[1]"}
    assert max(abs(uplift - base - sum(parts.values())) for uplift, base, parts in found) < 1e-9
    with pytest.raises(InputError, match="already has a column"):
        model.explain(explained)
    with pytest.raises(InputError, match="no column 'x1'"):
        model.explain(df.drop("x1"))
