"""A model that the package does not have needs only a formula to be scored, exported and explained."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from drawn_models import drawn_ensemble

from spark_uplift.bins.features import Feature
from spark_uplift.models.contributions import Explainer
from spark_uplift.models.formula import BINS, Column, Formula, Term, argmax, choose, evaluate, sums
from spark_uplift.models.sql.query import to_sql

FEATURES = [Feature(f"x{i}", f"x{i}", "integer", False, (0, 1, 2, 3)) for i in range(3)]
VALUES = np.random.default_rng(0).integers(0, 5, (3, 200))
BINNED = (VALUES + 1).astype(np.uint8)
OUTCOMES, TAKE_UP = (drawn_ensemble(np.random.default_rng(seed), FEATURES, 4, 3, 3) for seed in (1, 2))


def complier_effects(outcomes, take_up):
    return [(outcomes[k] - outcomes[0]) / (1 + np.exp(-take_up[k]) * take_up[0] * take_up[0]) for k in (1, 2)]


@pytest.fixture
def formula():
    """Effects on those who take up an offer. The best is chosen by another measure than its size."""
    outcomes, take_up = sums(OUTCOMES), sums(TAKE_UP)
    effects, best = complier_effects(outcomes, take_up), argmax(*take_up[1:])
    columns = {
        "uplift": Column([choose(best, *effects)]),
        "offer": Column([best], labels=("a", "b")),
        "take_up": Column(take_up[1:], keys=("a", "b")),
    }
    return Formula(effects, best, columns)


def test_a_formula_gives_what_the_same_arithmetic_gives_on_arrays(formula):
    take_up, scores = TAKE_UP.add_up(BINNED), formula.score(BINNED)
    best = take_up[:, 1:].argmax(axis=1)
    assert set(best) == {0, 1} and np.array_equal(scores["offer"], best)
    assert np.array_equal(scores["take_up"], take_up[:, 1:])
    assert np.array_equal(
        scores["uplift"], np.choose(best, complier_effects(OUTCOMES.add_up(BINNED).T, take_up.T))
    )


def test_its_sql_gives_the_same(formula):
    with duckdb.connect() as connection:
        connection.register("people", pd.DataFrame(VALUES.T, columns=[f.name for f in FEATURES]))
        found = connection.execute(to_sql(formula, FEATURES, "people", "duckdb")).df()
    scores = formula.score(BINNED)
    assert list(found) == ["x0", "x1", "x2", *scores] and list(found.offer) == [
        "ab"[k] for k in scores["offer"]
    ]
    np.testing.assert_allclose(found.uplift, scores["uplift"], atol=1e-12)
    np.testing.assert_allclose(pd.DataFrame(found.take_up.tolist()), scores["take_up"], atol=1e-12)


def test_its_contributions_sum_to_its_uplift(formula):
    base, contributions = Explainer(formula).explain(BINNED)
    assert len(set(base)) == 2
    np.testing.assert_allclose(base + contributions.sum(axis=0), formula.score(BINNED)["uplift"], atol=1e-12)


def test_rows_are_scored_alike_in_slices(formula, monkeypatch):
    whole = formula.score(BINNED)
    monkeypatch.setattr("spark_uplift.models.formula._ROWS_AT_ONCE", 64)
    np.testing.assert_equal(formula.score(BINNED), whole)


def test_a_term_that_is_used_twice_is_worked_out_once():
    calls = []
    shared = Term(lambda bins: calls.append(1) or 1.0 * bins[0], BINS)
    result = shared * shared - shared
    assert np.array_equal(evaluate([result], {BINS: BINNED})[result], VALUES[0] * (VALUES[0] + 1))
    assert len(calls) == 1


def test_equal_effects_go_to_the_first_treatment_and_no_gain_to_the_control():
    effects = [
        Term(lambda bins, values=values: np.array(values), BINS) for values in ([2, 0, -1.0], [2, 0, 1.0])
    ]
    scores = Formula.of(("none", "a", "b"), False, effects[0], effects).score(BINNED[:, :3])
    assert list(scores["best_arm"]) == [1, 0, 2]
