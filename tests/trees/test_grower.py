"""However the work is cut up, the trees are the same."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

from spark_uplift.bins.layout import N_BINS
from spark_uplift.errors import InputError
from spark_uplift.models.archive import to_bytes
from spark_uplift.settings import CRITERIA
from spark_uplift.trees import grower, histograms, refill, subtrees
from spark_uplift.trees.estimands import ArmMeans
from spark_uplift.trees.growth import Plan

OPTIONS = {
    "control": 0,
    "adjust": False,
    "num_trees": 5,
    "max_depth": 7,
    "min_samples_leaf": 8,
    "min_samples_arm": 2,
}
SLOT = 3 * N_BINS * 32  # The bytes of one feature in one node.
BUDGETS = {
    "roomy": [],
    "a job for each sweep": [(histograms, "_JOB_BYTES", 1), (refill, "_JOB_BYTES", 1)],
    "a few nodes in a sweep": [(histograms, "_SWEEP_BYTES", 12 * SLOT), (subtrees, "_JOB_BYTES", 20_000)],
    "a feature in a piece": [(histograms, "_PIECE_BYTES", 1), (subtrees, "_SMALL_BATCH_ROWS", 1)],
    "a few nodes in a piece": [(histograms, "_MERGE_BYTES", 100 * SLOT), (subtrees, "_BATCH_BYTES", 15_000)],
}


def wide(n, binary=False):
    """More features than are gathered at once, some with every bin in use."""
    random = np.random.default_rng(0)
    return support.mixed(n, 1, 3, binary).assign(**{f"x{i}": random.normal(size=n) for i in range(5, 12)})


def gather_where(monkeypatch, wanted):
    """Returns a count of the sweeps and gatherings that then happen."""
    calls = Counter()

    def counted(name):
        real = getattr(grower, name)
        monkeypatch.setattr(grower, name, lambda *given: calls.update([name]) or real(*given))

    def choose(source, plan, frontier):
        return wanted(frontier) & (frontier.n_rows <= subtrees.most_gathered_rows(source))

    counted("sweep_level"), counted("finish_gathered")
    monkeypatch.setattr(grower, "_to_gather", choose)
    return calls


@pytest.mark.parametrize("criterion", CRITERIA)
def test_sweeping_and_gathering_agree(monkeypatch, criterion):
    frame, saved = wide(2000, binary=True), []
    for depth, used in [
        (0, {"finish_gathered"}),
        (2, {"sweep_level", "finish_gathered"}),
        (99, {"sweep_level"}),
    ]:
        with monkeypatch.context() as patch:
            calls = gather_where(patch, lambda frontier, depth=depth: frontier.depth >= depth)
            model = support.forest(frame, criterion=criterion, max_features=9, honest=False, **OPTIONS)
        assert set(calls) == used
        saved.append(to_bytes(model))
    assert len(set(saved)) == 1 and model.leaves.trees.depth.max() > 3


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("budget", BUDGETS)
def test_memory_budgets_change_nothing(monkeypatch, budget, scattered):
    frame, options = wide(3000), OPTIONS | {"weight_col": "weight", "max_features": 10}
    expected = to_bytes(support.forest(frame, **options))
    for module, name, value in BUDGETS[budget]:
        monkeypatch.setattr(module, name, value)
    # Setting aside some nodes of a level leaves gaps among those that are swept.
    calls = gather_where(monkeypatch, lambda frontier: (frontier.depth > 1) & (frontier.n_rows % 3 == 0))
    assert to_bytes(support.forest(frame, scattered=scattered, batch_rows=700, **options)) == expected
    assert calls["sweep_level"] > 3 and calls["finish_gathered"]


def test_chunks_of_thousands_of_rows(monkeypatch):
    """A bag then spans several chunks, and rows are routed node by node."""
    frame = support.mixed(300_000).assign(x5=np.random.default_rng(0).normal(size=300_000))
    options = OPTIONS | {"num_trees": 2, "max_depth": 10, "max_features": 3}
    expected = to_bytes(support.forest(frame, **options))
    for depth in (0, 99):
        gather_where(monkeypatch, lambda frontier, depth=depth: frontier.depth >= depth)
        assert to_bytes(support.forest(frame, **options)) == expected


def test_rows_that_change_under_a_gathering_are_noticed(monkeypatch):
    def gather(self, jobs, step):
        return [job.run([block.take(np.arange(0, len(block), 2)) for block in self.blocks]) for job in jobs]

    gather_where(monkeypatch, lambda frontier: frontier.depth >= 0)
    monkeypatch.setattr(support.ScatteredSnapshot, "gather", gather)
    with pytest.raises(InputError, match="changed while"):
        support.forest(wide(1000), scattered=True, **OPTIONS)


@given(st.integers(1, 11), st.integers(-(2**63), 2**63 - 1))
def test_feature_draws_are_even_and_depend_on_tree_and_depth_alone(count, seed):
    plan = Plan(ArmMeans().rules(np.ones(2), 1), 9, np.zeros(200, np.uint64), 12, count, seed)
    tree, depth = np.divmod(np.arange(2000), 10)
    table, row = plan.draw_features(tree, depth)
    assert (np.diff(table.astype(int)) > 0).all()
    np.testing.assert_allclose(np.bincount(table[row].ravel()) / 2000, count / 12, atol=0.06)
    few, few_row = plan.draw_features(tree[::-7], depth[::-7])
    assert np.array_equal(few[few_row], table[row[::-7]])
    assert not np.array_equal(replace(plan, seed=seed ^ 1).draw_features(tree, depth)[0], table)
