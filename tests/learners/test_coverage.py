"""Claims about the truth hold as often as they say. benchmarks/interval_coverage.py measures them."""

import math
from functools import partial

import numpy as np
import pytest
import simulations
import support
from simulations import athey_imbens, leaf_errors

from spark_uplift import datasets

UNPRUNED = {"adjust": False, "prune": False, "max_depth": 9, "min_samples_leaf": 100}
USUAL_ERROR = math.sqrt(2 / math.pi) / 1.645  # A normal error's mean size, over half a 90% interval.


def errors_of(design, n, runs, **options):
    """Given its splits, an honest tree's leaves err independently, so a few large trees make many trials."""
    return np.abs(np.concatenate([errors for errors, _ in leaf_errors(design, n, runs, **options)]))


def calibrated(errors):
    """From 700 trials, each bound is over three standard errors away."""
    return abs(np.mean(errors <= 1) - 0.9) < 0.035 and abs(errors.mean() / USUAL_ERROR - 1) < 0.09


@pytest.mark.parametrize(
    ("design", "n", "runs", "options"),
    [
        (partial(athey_imbens, 1), 20_000, 26, {}),
        (partial(athey_imbens, 2), 20_000, 14, UNPRUNED),
        (simulations.duplicates, 4000, 120, UNPRUNED | {"criterion": "ddp"}),
        (simulations.repeated_ids, 20_000, 14, UNPRUNED | {"id_col": "id"}),
        (simulations.weighted, 20_000, 14, UNPRUNED | {"weight_col": "weight"}),
        (simulations.countries, 20_000, 14, UNPRUNED | {"propensity_col": "propensity"}),
    ],
    ids=["defaults", "unpruned", "duplicates", "repeated ids", "weights", "propensities"],
)
def test_a_tree_s_intervals_cover_and_would_not_if_a_fifth_narrower_or_wider(design, n, runs, options):
    errors = errors_of(design, n, runs, **options)
    assert len(errors) > 700 and calibrated(errors)
    assert not calibrated(errors / 0.8) and not calibrated(errors / 1.2)


@pytest.mark.parametrize(
    ("design", "options"),
    [(partial(athey_imbens, 2), {"honest": False}), (simulations.repeated_ids, {})],
    ids=["without honesty", "without the id"],
)
def test_intervals_fail_without_their_safeguards(design, options):
    assert np.mean(errors_of(design, 20_000, 3, **UNPRUNED, **options) <= 1) < 0.75


@pytest.mark.parametrize("name", [name for name in simulations.WITHOUT_EFFECT if name != "50,000 rows"])
def test_no_effect_gives_one_leaf(name):
    assert simulations.one_leaf_runs(simulations.WITHOUT_EFFECT[name], 10, adjust=False) >= 9


def test_a_clean_experiment_is_not_called_confounded():
    assert not support.tree(simulations.smooth(5000, 0)).notes


@pytest.mark.parametrize("fit", [support.tree, partial(support.forest, num_trees=50), support.boosting])
def test_assignment_rates_that_differ_by_country_cause_no_bias(fit):
    frame = simulations.countries(10_000, 0)
    assert np.diff(frame.groupby("treatment").outcome.mean())[0] > 1.5
    model = fit(frame)
    assert model.predict(frame).uplift.mean() == pytest.approx(0.5, abs=0.1)
    assert "'x4'" in model.notes[0]


def test_a_constant_effect_under_confounding_gives_one_leaf():
    segments = support.tree(datasets.local("nie_wager", 100_000, setup="C")).segments()
    assert list(segments.uplift) == [pytest.approx(1, abs=0.03)]


def test_a_country_that_is_never_treated_draws_a_warning():
    frame = simulations.countries(5000, 0)
    with pytest.warns(UserWarning, match="Overlap is poor.*'x4'"):
        model = support.tree(frame[(frame.x4 != "de") | (frame.treatment == 0)])
    assert model.outline()[0].effect[0] == pytest.approx(0.5, abs=0.2)


def test_a_forest_s_intervals_cover_a_smooth_effect():
    shares, widths, _ = simulations.forest_coverage(simulations.smooth, 5000, 2, num_trees=200)
    assert shares.mean() > 0.95 and widths.mean() < 0.95


def test_a_forest_s_intervals_cover_extreme_effects_only_with_the_allowance_for_smoothing():
    def cover(**options):
        return simulations.forest_coverage(
            partial(simulations.nie_wager, "B"), 5000, 2, num_trees=200, **options
        )[2].mean()

    assert cover() > 0.9 > 0.8 > cover(calibrate=False)
