"""Boosting's rival models, and its large tables, which are here small ones in small shards."""

import numpy as np
import pandas as pd
import pytest
import support

from spark_uplift import InputError, datasets
from spark_uplift.learners.boosting import blend, shards
from spark_uplift.models.archive import to_bytes


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 1 << 20)


def error(model, frame):
    return np.mean((model.predict(frame).uplift - frame.true_uplift) ** 2)


def test_shards_change_no_byte_wherever_they_run(small_shards):
    frame = datasets.local("nie_wager", 16_000, setup="B")
    model = support.boosting(frame, num_trees=12)
    shuffled = support.boosting(
        frame.sample(frac=1, random_state=0), num_trees=12, batch_rows=999, scattered=True
    )
    assert to_bytes(shuffled) == to_bytes(model)
    assert error(model, frame) < 0.03 * frame.true_uplift.var()


def test_shards_take_a_constant_effect_from_the_rows_that_they_learn_from(small_shards):
    """The held-out eighth would give it with 2.6 times the standard error."""
    errors, spreads = [], []
    for seed in range(8):
        random = np.random.default_rng(seed)
        frame = pd.DataFrame({"x1": random.normal(size=10_000), "treatment": np.arange(10_000) % 2})
        frame["outcome"] = frame.treatment + random.normal(size=len(frame))
        uplift = support.boosting(frame, adjust=False).predict(frame).uplift
        errors.append(uplift.mean() - np.diff(frame.groupby("treatment").outcome.mean())[0])
        spreads.append(uplift.std())
    assert np.std(errors) < 0.015 and np.count_nonzero(np.array(spreads) > 1e-9) <= 1


def test_the_trees_of_some_shards_stand_for_all(small_shards, monkeypatch):
    frame = datasets.local("nie_wager", 24_000, setup="D")
    every = support.boosting(frame, num_trees=20)
    monkeypatch.setattr(shards, "_MOST_TREE_SHARDS", 4)
    some = support.boosting(frame, num_trees=20)
    assert len(some.t_learner.trees) < 0.7 * len(every.t_learner.trees)
    assert error(some, frame) < 1.3 * error(every, frame)


def test_a_simple_small_control_arm_gets_the_t_learner():
    frame = datasets.local("criteo_like", 150_000)
    model = support.boosting(frame, feature_cols=[f"f{i}" for i in range(12)], outcome_col="visit")
    assert model.t_learner_share > 0.1
    assert error(model, frame) < 0.3 * frame.true_uplift.var()


def test_a_rare_outcome_s_baseline_is_calibrated_and_has_its_jump():
    random, n = np.random.default_rng(0), 60_000
    spend = np.where(random.uniform(size=n) < 0.8, 0, random.uniform(size=n))
    rate = 1 / (1 + np.exp(5.5 - 2.5 * (spend > 0) - 3 * spend))
    frame = pd.DataFrame(
        {"x1": spend, "treatment": np.arange(n) % 2, "outcome": random.uniform(size=n) < rate}
    )
    found = np.array([outcomes["0"] for outcomes in support.boosting(frame).predict(frame).arm_outcome])
    assert np.sqrt(np.mean((found - rate) ** 2)) < 0.008


def test_an_effect_in_a_long_tail_is_not_clipped_away():
    random, n = np.random.default_rng(1), 40_000
    frame = pd.DataFrame({"x1": random.uniform(size=n), "treatment": np.arange(n) % 2})
    large = frame.treatment * (frame.x1 > 0.5) * (random.uniform(size=n) < 0.03)
    frame["outcome"] = (random.uniform(size=n) < 0.3) * random.exponential(size=n) + 500 * large
    seen = np.diff(frame.groupby("treatment").outcome.mean())[0]
    assert support.boosting(frame).predict(frame).uplift.mean() == pytest.approx(seen, rel=0.05)


def test_an_arm_of_one_unit_is_refused():
    frame = support.mixed(2000).assign(id=lambda rows: rows.id % 8, treatment=lambda rows: rows.id == 0)
    with pytest.raises(InputError, match="Arm 'true' has too few units"):
        support.boosting(frame, id_col="id")


def test_confounding_by_an_interaction_fades_as_the_table_grows():
    frame = datasets.local("nie_wager", 400_000, setup="A", seed=3)
    assert error(support.boosting(frame), frame.head(5000)) < 0.0015


@pytest.mark.parametrize("seed", range(5))
def test_the_blend_s_weights_are_the_best_that_are_not_negative(seed):
    """The optimum's conditions: no slope at a positive weight, and a downward one at zero."""
    random = np.random.default_rng(seed)
    changes, truth = random.normal(size=(6, 200)), np.array([1, -1, 0.5, 2, -0.5, 0])
    changes[5] = changes[0]  # Two stages can be the same model.
    evidence = blend._Evidence(changes @ changes.T, changes @ (truth @ changes + random.normal(size=200)))
    priors, free = random.uniform(size=6), np.arange(6) != 2
    weights = blend._solve(evidence, priors, free)
    slopes = evidence.slopes(weights) + (priors - weights) / blend._STAGE_SPREAD**2
    assert weights[2] == priors[2] and list(np.flatnonzero(weights <= 0)) == [1, 4] and weights.min() == 0
    assert np.abs(slopes[[0, 3, 5]]).max() < 1e-8 and slopes[[1, 4]].max() < 0
