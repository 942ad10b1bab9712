import numpy as np
import pytest

from spark_uplift.numerics.sums import sums_by


@pytest.mark.parametrize(("n_cells", "n_terms"), [(7, 2), (1000, 2), (7, 20)])
@pytest.mark.parametrize("as_given", [np.array, list])
def test_sums_by_cell_are_numpys(n_cells, n_terms, as_given):
    random = np.random.default_rng(0)
    cell, terms = random.integers(0, n_cells, 500), random.normal(size=(n_terms, 500))
    expected = np.column_stack([np.bincount(cell, term, n_cells) for term in terms])
    np.testing.assert_allclose(sums_by(cell, n_cells, as_given(terms)), expected, atol=1e-12)


def test_weights_come_first_and_groups_second():
    cell, group = np.array([0, 2, 2, 2, 2], np.uint8), np.array([1, 0, 1, 1, 0], np.uint8)
    sums = sums_by(cell, 3, [np.array([1, 2, 3, 4, 5])], group, 2, weight=np.array([2, 1, 0.5, 1, 0]))
    assert sums.tolist() == [[[0, 0], [2, 2]], [[0, 0], [0, 0]], [[1, 2], [1.5, 5.5]]]
