"""Allocations under limits, against the linear program."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.optimize import linprog

from spark_uplift import allocate


def allocated(nets, costs, budget=None, ids=None, groups=None, **limits):
    """Each row's arm, net gain and spend. `nets` and `costs` are (rows, treatments). It is read in three batches."""
    nets, costs = np.broadcast_arrays(np.asarray(nets, float), np.asarray(costs, float))
    arms = range(1, nets.shape[1] + 1)
    table = pd.DataFrame(
        {f"s{k}": (nets + costs)[:, k - 1] for k in arms} | {f"c{k}": costs[:, k - 1] for k in arms}
    )
    table = pa.table(table.assign(group=0 if groups is None else groups, id=0 if ids is None else ids))
    audience = allocate(
        pa.Table.from_batches(table.to_batches(len(table) // 3 + 1)),
        {k: f"c{k}" for k in arms},
        budget=budget,
        id_col=None if ids is None else "id",
        by=None if groups is None else "group",
        score_col={k: f"s{k}" for k in arms},
        control=0,
        **limits,
    )
    chosen, rows = np.array(audience["action"]).astype(int), np.arange(len(nets))
    np.testing.assert_allclose(audience["net_gain"], nets[rows, chosen - 1] * (chosen > 0), atol=1e-6)
    return chosen, np.array(audience["net_gain"]), costs[rows, chosen - 1] * (chosen > 0)


def drawn_problem(seed, n_rows):
    """Gains and costs that are smooth, rounded, of a few kinds, alike in return, or a constant apart."""
    rng = np.random.default_rng(seed)
    n_treatments, n_groups = rng.integers(1, 5), rng.integers(4)
    costs = rng.exponential(1, (rng.choice([1, n_rows]), n_treatments)).round(2) + np.zeros((n_rows, 1))
    nets, kinds = rng.normal(0.5, 1, costs.shape) + costs, rng.integers(4, size=n_rows)
    nets, costs = [
        (nets, costs),
        (nets.round(), costs.round()),
        (nets[kinds], costs[kinds]),
        (costs * 0.7, costs),
        (nets[:, :1] + rng.random(n_treatments), costs),
    ][seed % 5]
    groups = rng.integers(n_groups, size=n_rows) if n_groups > 1 else None
    budgets = (rng.random(n_groups) * n_rows / max(n_groups, 1)).round(1)
    some = {k + 1: rng.integers(n_rows // n_treatments) for k in range(n_treatments) if rng.random() < 0.8}
    max_rows = [rng.integers(n_rows), some, some, None][rng.integers(4)]
    budget = dict(enumerate(budgets)) if n_groups > 1 else budgets[0] if n_groups else None
    return nets, costs, {"budget": budget, "groups": groups, "max_rows": max_rows}


def constraints(costs, budget, groups, max_rows):
    """Each one's coefficients by row and treatment, and its limit."""
    one_hot, ones = np.eye(costs.shape[1]), np.ones(costs.shape)
    budgets = {} if budget is None else budget if groups is not None else {None: budget}
    found = [(costs * np.reshape(groups == group, (-1, 1)), amount) for group, amount in budgets.items()]
    if isinstance(max_rows, dict):
        return found + [(ones * one_hot[arm - 1], cap) for arm, cap in max_rows.items()]
    return found + ([] if max_rows is None else [(ones, max_rows)])


def shortfall(nets, costs, limits, arms):
    """How far these arms earn below the linear program, in the greatest gain of a row. They must keep the limits."""
    chosen, bounds = np.eye(nets.shape[1] + 1)[arms, 1:], constraints(costs, **limits)
    for terms, limit in bounds:
        assert (terms * chosen).sum() <= limit * (1 + 1e-14)
    assert (nets[chosen > 0] > 0).all()
    one_arm_each = sparse.kron(sparse.eye(len(nets)), np.ones(nets.shape[1]))
    terms = sparse.vstack([one_arm_each, *(sparse.csr_matrix(terms.ravel()) for terms, _ in bounds)])
    optimum = -linprog(-nets.ravel(), terms, [*np.ones(len(nets)), *(limit for _, limit in bounds)]).fun
    return (optimum - (nets * chosen).sum()) / max(nets.max(), 1e-9), len(bounds)


@pytest.mark.parametrize("seed", [*range(40), 181])
def test_within_one_row_of_the_linear_program_for_each_limit_in_any_order(seed):
    nets, costs, limits = drawn_problem(seed, n_rows := 1000 if seed > 40 else 300)
    ids = None if seed % 2 else np.arange(n_rows)
    arms, gains, _ = allocated(nets, costs, ids=ids, **limits)
    lost, n_limits = shortfall(nets, costs, limits, arms)
    assert -1e-6 <= lost <= n_limits + 1e-6

    limits["groups"] = None if limits["groups"] is None else limits["groups"][::-1]
    again, other_gains, _ = allocated(
        nets[::-1], costs[::-1], ids=ids if ids is None else ids[::-1], **limits
    )
    assert sorted(other_gains) == sorted(gains)
    assert ids is None or (again[::-1] == arms).all()


def test_a_larger_budget_upgrades_to_the_dearer_arm_and_stops_where_gain_ends():
    nets, costs = [[2, 3], [1.5, 1], [-1, -1]], [1, 3]
    found = [allocated(nets, costs, budget)[0].tolist() for budget in (0, 1, 2, 4, 100)]
    assert found == [[0, 0, 0], [1, 0, 0], [1, 1, 0], [2, 1, 0], [2, 1, 0]]


@pytest.mark.parametrize(
    ("budget", "cost", "rows"),
    [(0.3, 0.1, 3), (500, 0.1, 5000), (7e-9, 7e-11, 100), (0.2999, 0.1, 2), (499.9999999999, 0.1, 4999)],
)
def test_decimal_costs_fill_the_budget_and_ties_go_to_the_smallest_ids(budget, cost, rows):
    ids = np.random.default_rng(0).permutation(6000) - 50
    arms, _, _ = allocated(np.ones((6000, 1)), cost, budget, ids)
    assert sorted(ids[arms > 0]) == list(range(-50, rows - 50))
    assert allocated(np.ones((6000, 1)), cost, budget, ids, max_rows=5500)[0].sum() == rows


def test_free_treatments_need_no_budget_and_an_unaffordable_one_blocks_nobody():
    assert allocated([[1], [1], [-1]], [[0], [1], [0]], 0)[0].tolist() == [1, 0, 0]
    assert allocated([[1e9], [1], [1]], [[10], [1], [1]], 2)[0].tolist() == [0, 1, 1]


def test_caps_are_filled_exactly_by_the_rows_that_gain_most():
    nets = np.random.default_rng(0).random((2000, 2))
    arms, _, _ = allocated(nets, [1, 5], max_rows=100)
    assert set(np.flatnonzero(arms)) == set(np.argsort(-nets.max(axis=1))[:100])
    assert np.bincount(allocated(nets, [1, 5], max_rows={1: 300, 2: 7})[0]).tolist() == [1693, 300, 7]
    assert np.bincount(allocated(nets, [1, 5], max_rows={2: 0})[0]).tolist() == [0, 2000]
    assert not allocated(-nets, [1, 5], 10, max_rows={2: 5})[0].any()


def test_a_budget_for_each_group_gives_what_each_would_get_alone():
    rng = np.random.default_rng(0)
    nets, groups, ids = rng.normal(1, 1, (900, 2)).round(1), rng.integers(9, size=900), np.arange(900)
    arms, _, _ = allocated(nets, [1, 2], {group: 20.0 * group for group in range(10)}, ids, groups)
    for group in range(9):
        own = groups == group
        assert (allocated(nets[own], [1, 2], 20.0 * group, ids[own])[0] == arms[own]).all()
