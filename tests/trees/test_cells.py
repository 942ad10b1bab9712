import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spark_uplift.bins.blocks import Block, repacked
from spark_uplift.trees.cells import borrowed_cells, sum_bags, zero_cells
from spark_uplift.trees.partials import drain, merge
from spark_uplift.trees.targets import COUNTED, OutcomeSums


def sparse_cells(largest):
    """Only a cell that has rows has sums."""
    values = st.integers(-largest - 1, largest)
    return st.dictionaries(st.integers(0, 299), st.tuples(st.integers(1, 2**59), values, values, values))


def dense(sparse):
    cells = zero_cells(300, COUNTED)
    for position, cell in sparse.items():
        cells[position] = cell
    return cells


@given(sparse_cells(2**63 - 1))
@example(dict.fromkeys(range(300), (2**59, -(2**63), -(2**63), 2**63 - 1)))
def test_a_message_holds_the_cells_and_leaves_them_zero(sparse):
    cells = dense(sparse)
    assert np.array_equal(merge([drain(cells)], zero_cells(300, COUNTED)), dense(sparse))
    assert not cells.any()


@given(st.lists(sparse_cells(2**59), max_size=6))
def test_merging_messages_adds_them(parts):
    messages, expected = (
        [drain(dense(part)) for part in parts],
        sum(map(dense, parts), zero_cells(300, COUNTED)),
    )
    assert np.array_equal(merge(messages, zero_cells(300, COUNTED)), expected)
    assert np.array_equal(merge([b"".join(messages)], zero_cells(300, COUNTED)), expected)


def test_small_counts_take_a_byte_each():
    assert len(drain(dense({3: (9, 9, 2, 2), 40: (1, 1, 0, 0)}))) - len(drain(dense({}))) == 10


def test_cells_left_dirty_by_an_error_are_not_lent_again():
    with pytest.raises(KeyError), borrowed_cells(10, COUNTED) as cells:
        cells[:] = 1
        raise KeyError
    with borrowed_cells(10, COUNTED) as cells:
        assert not cells.any()


@given(st.integers(0, 2**32), st.integers(-40, 40), st.integers(-20, 20), st.integers(1, 3000))
def test_fixed_point_sums_are_accurate_at_any_scale(seed, outcome_power, weight_power, n):
    random = np.random.default_rng(seed)
    y, w = random.uniform(-1, 1, n) * 10.0**outcome_power, random.uniform(size=n) * 10.0**weight_power
    arm, bucket = random.integers(0, 2, n, np.uint8), random.integers(0, 256, n, np.uint8)
    block = next(
        repacked(
            [Block(np.zeros((1, n), np.uint8), arm, y, bucket, np.zeros(n, np.uint16), w)], np.array([0])
        )
    )
    target = OutcomeSums.bounded(n, 10.0**weight_power, 10.0**outcome_power, 0.0, False)
    sums = target.real(sum_bags(block, target, 2)[:32, 1].sum(axis=0))
    chosen = (arm == 1) & (bucket < 128)
    assert sums[0] == chosen.sum()
    for power, found in enumerate(sums[1:]):
        tolerance = 1e-12 * n * 10.0 ** (weight_power + power * outcome_power)
        assert found == pytest.approx(math.fsum((w * y**power)[chosen]), rel=0, abs=tolerance)


@given(st.integers(1, 10**13), st.floats(1e-30, 1e30), st.floats(1e-30, 1e30))
def test_the_largest_sums_fit_even_if_the_source_has_grown_by_half(n_rows, weight, reach):
    steps = 1 / np.array(OutcomeSums.bounded(n_rows, weight, reach, 0.0, False).units)
    for power in range(3):
        assert 1.5 * n_rows * (1.5 * weight) * (1.5 * reach) ** power * steps[1 + power] < 2**63
