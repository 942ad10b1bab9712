import numpy as np

from spark_uplift.numerics.statistics import ratio, t_quantiles


def test_a_ratio_with_nothing_to_divide_by_takes_the_other_value():
    assert ratio(np.array([1, 3, 6]), np.array([0, -2, 4])).tolist() == [0, -1.5, 1.5]
    assert ratio(1, np.array([0, 2]), np.array([[7], [8]])).tolist() == [[7, 0.5], [8, 0.5]]
    assert ratio(np.array([1j, 2j]), np.array([1e-40j, 2])).tolist() == [0, 1j]


def test_t_quantiles_are_those_of_the_printed_tables():
    freedom = np.array([[0, 1, 2], [10, 30, 1e9]])
    expected = [[12.706, 12.706, 4.303], [2.228, 2.042, 1.960]]
    np.testing.assert_allclose(t_quantiles(0.95, freedom), expected, atol=5e-4)
    np.testing.assert_allclose(t_quantiles(0.99, 5), 4.032, atol=5e-4)
