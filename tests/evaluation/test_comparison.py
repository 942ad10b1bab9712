"""cross_predict and compare."""

import numpy as np
import pandas as pd
import pytest

import spark_uplift as su


def trial(n=2500, seed=0, size=1.0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"x": random.normal(size=n), "noise": random.normal(size=n), "id": np.arange(n) // 2}
    )
    frame["treatment"] = random.integers(2, size=n)
    return frame.assign(outcome=random.normal(size * frame.treatment * np.sign(frame.x)))


def tree(feature="x", **settings):
    return su.UpliftTree(feature_cols=[feature], adjust=False, **settings)


def test_each_row_is_scored_by_the_model_of_the_other_folds():
    frame, estimator = trial().set_index(np.arange(2500) * 3), tree(id_col="id", interval=0.9)
    scored = su.cross_predict(estimator, frame, folds=3)
    assert scored[list(frame)].equals(frame) and "leaf" not in scored
    assert scored.groupby("id").fold.nunique().max() == 1 and set(scored.fold) == {0, 1, 2}
    for fold, rows in scored.groupby("fold"):
        expected = estimator.fit(frame[scored.fold != fold]).predict(rows[["x"]]).drop(columns="leaf")
        assert rows[list(expected)].to_dict() == expected.to_dict()
    assert su.evaluate(scored).recommendation == "target"


def test_the_folds_offsets_do_not_bias_the_ranking():
    scored = su.cross_predict(tree(max_depth=0), trial(size=0))
    assert scored.uplift.nunique() == 5
    assert abs(su.evaluate(scored).qini) < abs(su.evaluate(scored.assign(fold=0)).qini) / 3


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_compare_puts_the_informed_model_first(higher_is_better):
    both = {"higher_is_better": higher_is_better}
    found = su.compare({"blind": tree("noise", **both), "informed": tree(**both)}, trial(), folds=3)
    assert (found.best, found.metric) == ("informed", "qini")
    assert found.table.finding.tolist() == ["best", "worse"] and "clearly the best" in repr(found)
    assert found.table.difference.tolist() == pytest.approx(
        (found.table.value - found.table.value.max()).tolist()
    )


def test_with_prices_it_ranks_rules_and_models_by_profit():
    estimators = {
        "blind": tree("noise"),
        "tree": tree(),
        "rules": su.PolicyTree(["x"], adjust=False, value=2, cost=0.5),
    }
    found = su.compare(estimators, trial(), folds=3, value=2, cost=0.5)
    assert found.metric == "profit" and found.table.finding.tolist() == ["best", "unclear", "worse"]
    rules = found.table.loc["rules"]
    assert rules.lower < 2500 * 0.75 < rules.upper and found.to_dict()["table"][2]["estimator"] == "blind"
    # The two treat nearly the same rows, so their difference is far better known than either.
    close = found.table.iloc[1]
    assert close.difference_upper - close.difference_lower < (close.upper - close.lower) / 2


def test_among_equals_the_first_is_best():
    table = su.compare({"first": tree(), "second": tree()}, trial(600), folds=2, cost=0.1).table
    assert table.finding.to_dict() == {"first": "best", "second": "unclear"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rows: su.cross_predict(tree(), rows, folds=1), "folds must be from 2"),
        (lambda rows: su.cross_predict(tree().fit(rows), rows), "Give an unfitted uplift estimator"),
        (lambda rows: su.cross_predict(tree(), rows.assign(Fold=1)), "already has a column 'Fold'"),
        (
            lambda rows: su.cross_predict(tree(), rows.assign(outcome=rows.outcome.shift())),
            "in 1 of 300 rows",
        ),
        (lambda rows: su.compare([tree()], rows), "must be a dict"),
        (lambda rows: su.compare({1: tree(), 2: tree(id_col="id")}, rows), "differ in id_col"),
        (lambda rows: su.compare({1: tree()}, rows, cost="price"), "no column 'price'"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(su.InputError, match=message):
        call(trial(300))
