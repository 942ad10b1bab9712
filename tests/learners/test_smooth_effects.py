"""Effects that flat leaves follow badly: a sum of many slopes, and one for each of very many levels."""

import duckdb
import numpy as np
import pandas as pd
import pytest
import support

from spark_uplift.learners.levels import shrunk_effects
from spark_uplift.models import archive
from spark_uplift.models.unknown_levels import unknown_levels
from spark_uplift.tables.frames import as_table


def experiment(frame, effect, random):
    treated = random.integers(2, size=len(frame))
    return frame.assign(
        treatment=treated, outcome=treated * effect + random.normal(size=len(frame)), truth=effect
    )


def by_level(spread, n=20_000, n_levels=900, seed=0, text=True):
    random = np.random.default_rng(seed)
    level = random.integers(n_levels, size=n)
    frame = pd.DataFrame({"x1": random.normal(size=n), "xstore": [f"s{k}" for k in level] if text else level})
    return experiment(frame, 0.5 * frame.x1 + random.normal(0, spread, n_levels)[level], random)


def error(scores, frame):
    return np.mean((scores.uplift - frame.truth) ** 2) / frame.truth.var()


def coverage(scores, frame):
    return frame.truth.between(scores.uplift_lower, scores.uplift_upper).mean()


def assert_whole(model, frame, tmp_path):
    """Saved, explained and exported, it gives the scores that it predicts."""
    scores, rows = model.predict(frame), frame
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(archive.load(tmp_path / "model").predict(frame), scores, check_exact=True)
    explained = model.explain(frame)
    shares = pd.DataFrame(map(dict, explained.contributions))
    assert list(shares) == [name for name in frame if name.startswith("x")]
    np.testing.assert_allclose(explained.uplift_base + shares.sum(axis=1), scores.uplift, atol=1e-8)
    found = duckdb.connect().register("rows", rows).sql(model.to_sql("rows", "duckdb")).df()
    for name in found.columns.intersection(["uplift", "uplift_lower", "uplift_upper"]):
        np.testing.assert_allclose(found[name], scores[name], atol=1e-8)


@pytest.mark.parametrize("fit", [support.forest, support.boosting])
def test_a_bent_sum_of_many_slopes_is_followed(fit, tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(4000, 12))).add_prefix("x")
    frame = experiment(frame, 2 * np.tanh(frame.sum(axis=1) / 3), random)
    model = fit(frame, num_trees=40, interval=0.95, max_bins=64)
    scores = model.predict(frame)
    assert error(scores, frame) < 0.025 and coverage(scores, frame) > 0.9
    assert_whole(model, frame.head(200), tmp_path)


@pytest.mark.parametrize(("fit", "text"), [(support.forest, False), (support.boosting, True)])
def test_each_of_many_levels_gets_its_own_effect(fit, text, tmp_path):
    frame = by_level(1.0, text=text)
    model = fit(frame, num_trees=8, interval=0.95, categorical_cols=["xstore"])
    scores = model.predict(frame)
    # With 22 rows to a level, the best possible is 0.125. Pooling all but 254 levels would give 0.55.
    assert error(scores, frame) < 0.17 and coverage(scores, frame) > 0.9
    assert list(model.feature_importances.index) == ["xstore", "x1"]
    new = frame.head(300).assign(xstore=frame.xstore.where(frame.index >= 7, "new" if text else -1))
    assert unknown_levels(as_table(new), model.binner) == {"xstore": 7}
    assert_whole(model, new, tmp_path)


def test_levels_change_no_byte_wherever_their_rows_are():
    frame = by_level(1.0, 8000, 500)
    model = support.forest(frame, num_trees=4)
    shuffled = support.forest(
        frame.sample(frac=1, random_state=0), num_trees=4, batch_rows=999, scattered=True
    )
    assert len(model.binner.features) > 2 and archive.to_bytes(shuffled) == archive.to_bytes(model)


def test_levels_that_differ_only_in_their_noise_get_no_effects():
    found = []
    for seed in range(200):
        random = np.random.default_rng(seed)
        weights = random.poisson(random.lognormal(1, 1, (400, 1, 1)), (400, 2, 2))
        totals = np.sqrt(weights) * random.normal(size=weights.shape) * random.lognormal(size=(400, 1, 1))
        found.append(shrunk_effects(np.stack([weights, totals], axis=-1))[0].any())
    assert np.mean(found) <= 0.04


def test_a_forest_of_a_constant_effect_gets_no_pilot():
    random = np.random.default_rng(0)
    frames = [
        experiment(pd.DataFrame(random.normal(size=(1500, 3))).add_prefix("x"), 1, random) for _ in range(8)
    ]
    assert sum(support.forest(frame, num_trees=4).calibration.additions is not None for frame in frames) <= 1


@pytest.mark.parametrize("fit", [support.forest, support.boosting])
def test_an_arm_of_a_few_rows_is_not_overfitted(fit):
    random = np.random.default_rng(1)
    frame = pd.DataFrame(random.normal(size=(2000, 4))).add_prefix("x")
    frame = experiment(frame, 2 * np.sin(frame.x0 + frame.x1), random)
    frame.loc[:5, "treatment"] = 2
    effects = pd.DataFrame(map(dict, fit(frame, num_trees=8, control=0).predict(frame).arm_uplift))
    assert np.mean((effects["1"] - frame.truth) ** 2) < 0.15 and effects["2"].abs().max() < 4
