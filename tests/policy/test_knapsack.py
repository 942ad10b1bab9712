import numpy as np
import pytest
from evaluation_rows import as_rows
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from spark_uplift.policy.knapsack import Budget, Options, choose_arms, find_cutoff, list_steps


def allocated(nets, costs, budget, ids=None, n_blocks=None):
    """Each row's arm, and the total net gain and spend. `nets` and `costs` are (rows, treatments)."""
    nets, costs = np.broadcast_arrays(np.asarray(nets, float), np.asarray(costs, float))
    options = Options(nets.T, costs.T, np.arange(len(nets)) if ids is None else np.asarray(ids))
    cutoff = find_cutoff(as_rows(list_steps(options, Budget(budget)), n_blocks), Budget(budget))
    arms = choose_arms(options, Budget(budget), cutoff, np.inf)
    rows = np.flatnonzero(arms)
    return arms, nets[rows, arms[rows] - 1].sum(), costs[rows, arms[rows] - 1].sum()


def linear_optimum(nets, costs, budget):
    one_arm_each = np.kron(np.eye(len(nets)), np.ones(nets.shape[1]))
    limits = [budget, *np.ones(len(nets))]
    return -linprog(-nets.ravel(), np.vstack([costs.ravel(), one_arm_each]), limits).fun


@given(st.integers(0, 10**6), st.integers(1, 4), st.floats(0, 1), st.booleans())
def test_within_one_row_of_the_linear_program(seed, n_treatments, share, tied):
    rng = np.random.default_rng(seed)
    costs = rng.exponential(1, (40, n_treatments))
    nets = rng.normal(0.5, 1, costs.shape) + costs
    if tied:
        costs, nets = costs.round(), nets.round()
    budget = round(share * 40, 3)
    arms, gain, spend = allocated(nets, costs, budget)
    optimum = linear_optimum(nets, costs, budget)
    assert spend <= budget * (1 + 1e-14)
    assert optimum - nets.max() - 1e-9 <= gain <= optimum + 1e-9

    order = rng.permutation(40)
    assert (allocated(nets[order], costs[order], budget, order, n_blocks=3)[0] == arms[order]).all()


def test_a_larger_budget_upgrades_to_the_dearer_arm_and_stops_where_gain_ends():
    nets, costs = [[2, 3], [1.5, 1], [-1, -1]], [1, 3]
    found = [allocated(nets, costs, budget)[0].tolist() for budget in (0, 1, 2, 4, 100)]
    assert found == [[0, 0, 0], [1, 0, 0], [1, 1, 0], [2, 1, 0], [2, 1, 0]]


@pytest.mark.parametrize(
    ("budget", "cost", "rows"), [(0.3, 0.1, 3), (500, 0.1, 5000), (7e-9, 7e-11, 100), (0.2999, 0.1, 2)]
)
def test_decimal_costs_fill_the_budget_and_ties_go_to_the_smallest_ids(budget, cost, rows):
    ids = np.random.default_rng(0).permutation(6000) - 50
    arms, _, _ = allocated(np.ones((6000, 1)), cost, budget, ids)
    assert sorted(ids[arms > 0]) == list(range(-50, rows - 50))


def test_free_treatments_need_no_budget_and_an_unaffordable_one_blocks_nobody():
    assert allocated([[1], [1], [-1]], [[0], [1], [0]], 0)[0].tolist() == [1, 0, 0]
    assert allocated([[1e9], [1], [1]], [[10], [1], [1]], 2)[0].tolist() == [0, 1, 1]
