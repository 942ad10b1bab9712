"""Each stage finds the effect that it is for, which the curves miss, and finds nothing in noise."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import learn_bins, profile_bins
from spark_uplift.bins.features import InputColumn
from spark_uplift.booster.backfit import fit_curves
from spark_uplift.booster.curves import add_curves, curve_ensemble
from spark_uplift.booster.indexes import fit_index
from spark_uplift.booster.losses import EffectLoss
from spark_uplift.booster.members import Booster, members_of
from spark_uplift.booster.merging import with_smooths_merged
from spark_uplift.booster.products import fit_products
from spark_uplift.booster.rounds import Boost, fit_trees
from spark_uplift.booster.smooths import fit_smooth
from spark_uplift.booster.stages import Layout, Step
from spark_uplift.booster.terms import Terms

N = 4000


class Trial:
    """Two members that have their curves, on an experiment with unit noise."""

    def __init__(self, effect, n_features=6, seed=0):
        random, ones = np.random.default_rng(seed), np.ones(N, int)
        x, arm = random.normal(size=(n_features, N)), random.integers(2, size=N).astype(np.uint8)
        arrays, self.truth = list(map(pa.array, x)), effect(x)
        binner = learn_bins([InputColumn(f"x{i}", "number") for i in range(n_features)], arrays, ones, 64)
        self.bins, buckets = binner.bin(arrays), (np.arange(N) * 256 // N).astype(np.uint8)
        outcome = (arm - 0.5) * self.truth + random.normal(size=N)
        rows = Block(self.bins, arm, outcome, buckets, np.zeros(N, np.uint16), weight=1.0 * ones)
        layout = Layout.of(rows, binner.features, profile_bins(binner, self.bins, ones), 1)
        self.booster = Booster(members_of(rows, 8, [0, 1]), loss := EffectLoss(np.full(2, 0.5)), layout, 0)
        flat = self.booster.scored([Terms(loss.constant(member.training)) for member in self.booster.members])
        self.curves = self.added(self.booster.run(fit_curves, flat), flat)

    def added(self, terms, fit=None):
        return self.booster.plus(fit or self.curves, terms)

    def rival(self, stage):
        return self.booster.mixed(self.curves, self.booster.run(stage, self.curves))

    def error(self, fit):
        return np.mean((np.diff(Terms.mean(fit.models).add_up(self.bins))[:, 0] - self.truth) ** 2)


def products(trial):
    return trial.added(trial.booster.run(fit_products, trial.curves))


def trees(trial):
    return trial.added(fit_trees(trial.booster, trial.curves, Boost(40, 0.3, 3, 6, significance=3)))


def index(trial):
    return trial.rival(fit_index)


def smooth(trial):
    return trial.rival(fit_smooth)


def test_curves_find_a_wave_and_a_step():
    trial = Trial(lambda x: np.sin(2 * x[0]) + (x[1] > 0.5))
    assert trial.error(trial.curves) < 0.05 * trial.truth.var()


@pytest.mark.parametrize(
    ("stage", "effect", "n_features", "most"),
    [
        (products, lambda x: x[0] * x[1], 6, 0.1),
        (index, lambda x: 0.05 * x.sum(axis=0), 40, 0.7),
        (index, lambda x: 2 * np.maximum(x.sum(axis=0) / 4, 0), 16, 0.25),
        (smooth, lambda x: 3 * np.exp(-np.square(x[:3] - 0.6).sum(axis=0) / 2), 6, 0.4),
        (trees, lambda x: 4.0 * (x[:3] > 0).all(axis=0), 6, 0.5),
    ],
)
def test_a_stage_finds_what_the_curves_miss(stage, effect, n_features, most):
    trial = Trial(effect, n_features)
    fit = stage(trial)
    assert trial.error(fit) < most * trial.error(trial.curves)
    for model, scores, member in zip(*fit, trial.booster.members, strict=True):
        np.testing.assert_allclose(model.add_up(member.held_out.bins), scores.held_out, atol=1e-9)


@pytest.mark.parametrize("stage", [products, index, smooth])
def test_a_stage_finds_next_to_nothing_in_noise(stage):
    trials = [Trial(lambda x: 0 * x[0], seed=seed) for seed in range(4)]
    assert np.mean([trial.error(stage(trial)) for trial in trials]) < 4 * (4 / N)


def test_merged_smooths_are_one_with_nearly_the_same_values():
    trial = Trial(lambda x: 3 * np.sin(x[0] + x[1]) * x[2])
    both = Terms.mean(trial.booster.run(fit_smooth, trial.curves))
    many = Terms.mean([both] * 20)
    for model in (both, many):
        merged, wanted = with_smooths_merged(model, trial.bins), both.add_up(trial.bins)
        assert len(merged.smooths) == 1
        assert np.mean((merged.add_up(trial.bins) - wanted) ** 2) < 0.005 * wanted.var()


@pytest.mark.parametrize("tolerance", [0, 0.01])
def test_flattened_curves_lose_no_more_than_their_tolerance(tolerance):
    trial = Trial(lambda x: x[0] + 0.3 * x[1])
    curves, layout = trial.curves.models[0].curves, trial.booster.layout
    ensemble = curve_ensemble(curves, layout.features, layout.counts, 2, tolerance)
    wanted = add_curves(np.zeros((N, 2)), curves, trial.bins)
    assert np.mean((ensemble.add_up(trial.bins) - wanted) ** 2) <= 1.5 * tolerance * wanted.var() + 1e-25
    assert (len(ensemble.values) < 0.5 * sum(map(len, curves.values()))) == bool(tolerance)


def test_one_wild_row_at_a_feature_s_end_is_no_effect():
    trial = Trial(lambda x: 0 * x[0])
    member, layout = trial.booster.members[0], trial.booster.layout
    bins, outcome = member.training.bins.copy(), member.training.outcome.copy()
    last = layout.features[0].n_bins - 1
    bins[0] = np.minimum(bins[0], last - 1)
    bins[0, 0], outcome[0] = last, 12.0
    rows = replace(member.training, bins=bins, outcome=outcome)
    step = Step(
        rows,
        trial.booster.loss,
        Layout.of(rows, *layout[:2], 1),
        Terms(np.zeros(2)),
        np.zeros((len(rows), 2)),
    )
    assert np.abs(fit_curves(step).add_up(bins)).max() < 0.2
