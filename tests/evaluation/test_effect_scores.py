import numpy as np
import pandas as pd
import pytest
from support import mixed

import spark_uplift as su


def confounded(n=8000, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"x": random.normal(size=n), "z": random.integers(2, size=n), "day": random.integers(40, size=n)}
    )
    chance = 1 / (1 + np.exp(-frame.x.clip(-1.5, 1.5)))
    frame["treatment"] = (random.random(n) < chance) * 1
    frame["chance"] = np.where(frame.treatment, chance, 1 - chance)
    return frame.assign(outcome=random.normal(3 * frame.x + frame.treatment * (1 + 2 * frame.z), 0.5))


def by_z(scored):
    return scored.groupby("z").effect_score.mean().tolist()


def test_scores_average_to_the_effect_under_confounding_and_keep_the_frame():
    frame = confounded().set_index(np.arange(8000)[::-1])
    scored = su.effect_scores(frame, ["x", "z"])
    assert scored.drop(columns="effect_score").equals(frame)
    assert by_z(scored) == pytest.approx([1, 3], abs=0.08)
    assert scored.effect_score.std() < 2  # Weighting alone gives about 9.


def test_wrong_propensities_are_made_good_by_the_outcome_models():
    frame = confounded()
    frame["chance"] = np.where(frame.treatment, frame.treatment.mean(), 1 - frame.treatment.mean())
    assert by_z(su.effect_scores(frame, ["x", "z"], propensity_col="chance")) == pytest.approx(
        [1, 3], abs=0.1
    )


def test_a_missing_confounder_is_made_good_by_the_propensities():
    assert by_z(su.effect_scores(confounded(), ["z"], propensity_col="chance")) == pytest.approx(
        [1, 3], abs=0.3
    )


def test_adjust_cols_are_corrected_for():
    frame, random = confounded(), np.random.default_rng(1)
    frame["treatment"] = (random.random(8000) < 0.2 + frame.day / 65) * 1
    frame["outcome"] = random.normal(frame.day / 4 + frame.treatment * (1 + 2 * frame.z), 0.5)
    assert by_z(su.effect_scores(frame, ["z"], adjust_cols=["day"])) == pytest.approx([1, 3], abs=0.08)


def test_each_treatment_has_a_column_whatever_the_order_of_the_rows():
    frame = mixed(1500, n_arms=3, binary=True)
    scored = su.effect_scores(frame, ["x1", "x3"], control=0, weight_col="weight")
    shuffled = su.effect_scores(
        frame.sample(frac=1, random_state=0), ["x1", "x3"], control=0, weight_col="weight"
    )
    assert shuffled.sort_index().equals(scored)
    means = np.average(scored[["effect_score_1", "effect_score_2"]], axis=0, weights=frame.weight)
    assert means == pytest.approx(
        su.check_experiment(frame, control=0, weight_col="weight").arms.effect[1:], abs=0.03
    )


def test_a_table_too_small_for_models_gets_the_plain_difference():
    frame = confounded(40)
    plain = frame.groupby("treatment").outcome.mean().diff().iloc[1]
    assert su.effect_scores(frame, ["z"]).effect_score.mean() == pytest.approx(plain)


def test_rows_without_overlap_are_warned_of():
    frame = confounded(3000).assign(treatment=lambda rows: rows.treatment * rows.z)
    with pytest.warns(UserWarning, match="predictions alone"):
        assert np.isfinite(su.effect_scores(frame, ["x", "z"]).effect_score).all()


def test_bad_input_is_refused():
    with pytest.raises(su.InputError, match="already has a column 'effect_score'"):
        su.effect_scores(confounded(50).assign(effect_score=1), ["x"])
    with pytest.raises(su.InputError, match="feature_cols is required"):
        su.effect_scores(confounded(50), [])
