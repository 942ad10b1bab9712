"""Claims about the truth hold as often as they say. benchmarks/interval_coverage.py measures them."""

from functools import partial

import numpy as np
import pytest
import simulations
import support
from simulations import athey_imbens, tree_coverage

from spark_uplift import datasets


def test_honest_intervals_cover_and_adaptive_ones_do_not():
    honest, adaptive = (
        np.mean(
            [
                tree_coverage(partial(athey_imbens, d), 2000, 20, adjust=False, prune=False, honest=h)
                for d in (1, 2)
            ]
        )
        for h in (True, False)
    )
    assert 0.86 < honest < 0.94 and adaptive < 0.8


def test_intervals_cover_under_the_defaults():
    assert 0.8 < tree_coverage(partial(athey_imbens, 1), 2000, 8).mean() < 0.98


@pytest.mark.parametrize(
    ("design", "options"),
    [
        (simulations.duplicates, {}),
        (simulations.repeated_ids, {"id_col": "id"}),
        (simulations.weighted, {"weight_col": "weight"}),
        (simulations.countries, {"propensity_col": "propensity"}),
    ],
)
def test_intervals_cover_on_awkward_tables(design, options):
    assert (
        0.85
        < tree_coverage(design, 4000, 40, adjust=False, prune=False, max_depth=3, **options).mean()
        < 0.95
    )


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
    shares, widths = simulations.forest_coverage(simulations.smooth, 5000, 2, num_trees=200)
    assert shares.mean() > 0.88 and widths.mean() < 1
