import pickle

import duckdb
import numpy as np
import pandas as pd
import pytest
from support import in_blocks, mixed

import spark_uplift as su
from spark_uplift.models.archive import to_bytes

XS = ["x0", "x1", "x2"]
MIXED = ["x1", "x2", "x3", "x4"]


def trial(effect, n=3000, seed=0, noise=0.5):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.integers(0, 4, (n, 3)), columns=XS)
    frame["treatment"] = random.integers(2, size=n)
    return frame.assign(outcome=random.normal(frame.treatment * effect(frame), noise))


def fitted(frame, features=XS, **settings):
    return su.PolicyTree(features, **{"adjust": False} | settings).fit(frame)


def treated(model, frame):
    return model.transform(frame).action == "1"


def exclusive_or(x):
    return 2.0 * ((x.x0 > 1) ^ (x.x1 > 1)) - 1


@pytest.fixture(scope="module")
def awkward():
    frame = mixed(6000, n_arms=3).assign(x3=lambda rows: rows.x3.replace("b", "b'; --"))
    return frame, fitted(frame, MIXED, control=0, max_depth=3, cost={1: 0.05, 2: 0.02}, weight_col="weight")


def test_it_finds_an_exclusive_or_and_its_worth():
    frame = trial(exclusive_or)
    model = su.PolicyTree(XS, value=2, cost=0.5).fit(frame)
    assert treated(model, frame).equals(exclusive_or(frame) > 0)
    assert list(model.transform(frame)) == [*frame, "action"]
    assert len(model.rules()) == 4 and model.rules().share.sum() == pytest.approx(1)
    assert model.net_gain_interval[0] < 0.75 < model.net_gain_interval[1] < 0.9
    assert model.best_blanket == "0" and model.gain_over_blanket == model.net_gain
    assert model.rules().query("action == '1'").uplift.tolist() == pytest.approx([1, 1], abs=0.2)


def test_it_looks_ahead_beyond_depth_two():
    def effect(x):
        return np.where(x.x2 > 0, exclusive_or(x), -1)

    frame = trial(effect, 6000)
    assert treated(fitted(frame, max_depth=3), frame).tolist() == (effect(frame) > 0).tolist()


def test_it_keeps_no_more_rules_than_the_effect_has():
    assert sum(len(fitted(trial(lambda x: 0, 1000, seed)).rules()) > 1 for seed in range(15)) <= 1
    assert fitted(trial(lambda x: x.x0 - 1.5)).rules().rule.tolist() == ["x0 <= 1", "x0 > 1"]
    assert fitted(trial(lambda x: x.x0 + 1)).rules().action.tolist() == ["1"]


def test_rules_fitted_to_noise_are_not_credited_with_it():
    models = [fitted(trial(lambda x: 0, 600, seed), prune=False, min_samples_leaf=10) for seed in range(20)]
    gains = np.array([model.net_gain for model in models])
    assert min(len(model.rules()) for model in models) > 2
    assert abs(gains.mean()) < 2.5 * gains.std() / np.sqrt(len(gains))


def test_prices_move_the_rules():
    frame = trial(lambda x: x.x0 * 1.0).assign(price=lambda x: 9.0 * (x.x1 > 1) + 0.5, worth=2)
    assert treated(fitted(frame, cost=2.5), frame).equals(frame.x0 > 2)
    assert treated(fitted(frame, cost=2.5, value="worth"), frame).equals(frame.x0 > 1)
    assert treated(fitted(frame, cost="price"), frame).equals((frame.x0 > 0) & (frame.x1 < 2))
    # A discount is also paid on what would have been bought anyway.
    frame["outcome"] += 3
    assert treated(fitted(frame, conversion_cost=1 / 3), frame).equals(frame.x0 > 1)


def test_lower_is_better_mirrors_the_outcome():
    frame = trial(exclusive_or)
    plain, mirrored = (
        fitted(frame, cost=0.1),
        fitted(frame.assign(outcome=-frame.outcome), cost=0.1, higher_is_better=False),
    )
    assert treated(mirrored, frame).equals(treated(plain, frame))
    assert (mirrored.rules().uplift <= 0).all() and mirrored.net_gain == pytest.approx(
        plain.net_gain, abs=0.05
    )


@pytest.mark.parametrize("prefix", ["", "a_"])
def test_actions_keep_their_direction_in_a_text_file(prefix, tmp_path):
    frame = trial(exclusive_or)
    frame["outcome"] *= -1
    model = fitted(frame[::2], cost=0.1, higher_is_better=False, prefix=prefix)
    model.transform(frame[1::2]).to_csv(path := tmp_path / "actions.csv", index=False)
    result = su.evaluate(path, action_col=f"{prefix}action", cost=0.1)
    assert result.recommendation == "target" and not result.experiment.higher_is_better
    assert f"END AS {prefix}action, 1 AS {prefix}lower_is_better" in model.to_sql("customers")


def test_confounding_does_not_make_a_harmful_treatment_look_good():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(0, 4, (4000, 3)), columns=XS)
    frame["treatment"] = (random.random(4000) < 0.2 + 0.2 * frame.x0) * 1
    frame["outcome"] = random.normal(2 * frame.x0 - 0.3 * frame.treatment, 0.5)
    model = su.PolicyTree(XS).fit(frame)
    assert model.rules().action.tolist() == ["0"] and "Confounding was found" in repr(model)


def test_the_model_is_the_same_in_any_order_and_on_a_cluster(awkward):
    frame, model = awkward
    scattered = in_blocks(frame.sample(frac=1, random_state=0), 700, scattered=True)
    again = su.PolicyTree(**model._given_params(), execution="cluster").fit(scattered)
    assert to_bytes(again.local) == to_bytes(model.local)


def test_the_sql_gives_the_same_actions(awkward):
    frame, model = awkward
    rows = pd.concat([frame, frame.assign(x2=np.nan), frame.assign(x3="unseen"), frame.assign(x4=99)])
    expected = model.transform(rows).action.tolist()
    assert set(expected) == {"0", "1", "2"} and model.to_sql().count("CASE") == 1
    for query in (
        model.to_sql("rows", "duckdb"),
        f"SELECT {model.to_sql(dialect='duckdb')} AS action FROM rows",
    ):
        assert duckdb.sql(query).df().action.tolist() == expected


def test_it_is_saved_shown_and_evaluated(awkward, tmp_path):
    frame, model = awkward
    model.save(tmp_path / "spark")
    model.local.save(tmp_path / "local")
    for path in tmp_path.iterdir():
        for loaded in (su.load(path), pickle.loads(pickle.dumps(su.PolicyTreeModel.load(path).local))):
            assert loaded.rules().equals(model.rules()) and repr(loaded) == repr(model)
    assert len(model.plot().axes) == 2 and "b'; --" in "".join(model.rules().rule)
    assert not model.drift(frame).drifted.any()
    result = su.evaluate(model.transform(mixed(3000, 1, 3)), action_col="action", adjust=False)
    assert result.recommendation == "target"


@pytest.mark.parametrize("n_rows", [2, 7, 60])
def test_a_tiny_table_gets_one_rule(n_rows):
    frame = trial(exclusive_or, n_rows).assign(treatment=np.arange(n_rows) % 2)
    model = su.PolicyTree(XS).fit(frame)
    assert model.rules().rule.tolist() == ["all rows"] and "No rule held up" in repr(model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cost": -1}, "cost must be finite and not negative"),
        ({"cost": {"mail": 1}}, "cost names 'mail'"),
        ({"cost": "spent"}, "records what each row's own arm cost"),
        ({"cost": "gaps"}, "'gaps' is null, negative or not finite in 1 of"),
        ({"value": "outcome"}, "a price is known before"),
        ({"value": {1: 2}}, "value must be a number"),
        ({"max_depth": 6}, "max_depth must be from 0 to 5"),
        ({"features": None}, "feature_cols is required"),
        ({"features": ["wide"], "max_bins": 255}, "too many rules to search"),
    ],
)
def test_bad_input_is_refused(settings, message):
    frame = trial(exclusive_or, 300).assign(spent=lambda x: x.treatment, gaps=lambda x: x.x0.shift())
    frame["wide"] = list(np.random.default_rng(0).random((300, 120)))
    with pytest.raises(su.InputError, match=message):
        fitted(frame, **settings)
