import math
from bisect import bisect_left

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spark_uplift.bins.cuts import learn_bins
from spark_uplift.bins.features import InputColumn
from spark_uplift.bins.layout import MISSING_BIN, OTHER_BIN

TYPES = {"number": pa.float64(), "integer": pa.int64(), "string": pa.string()}
INTEGERS = st.integers(-(2**63), 2**63 - 1)
ORDERED = st.tuples(st.just("number"), st.lists(st.none() | st.floats(), min_size=1)) | st.tuples(
    st.just("integer"), st.lists(st.none() | INTEGERS, min_size=1)
)


def learn(values, kind="number", max_bins=255, categorical=False, copies=None):
    copies = np.ones(len(values), np.int64) if copies is None else np.array(copies)
    column = InputColumn("x", kind, categorical or kind == "string")
    return learn_bins([column], [pa.array(values, TYPES[kind])], copies, max_bins)


def bins(binner, values, kind=None):
    return binner.bin([pa.array(values, TYPES[kind or binner.columns[0].kind])])[0].tolist()


@given(ORDERED, st.integers(2, 255))
@example(("number", [-math.inf, -1.7976931348623157e308, -5e-324, -0.0, 0.0, 5e-324, 1e308, math.inf]), 255)
@example(("number", [1.0, math.nextafter(1, 2), -math.inf, math.inf, math.nan]), 255)
@example(("number", [1.7e308, 1.7976931348623157e308]), 255)
@example(("integer", [2**63 - 1, 2**63 - 2, -(2**63), 2**53, 2**53 + 1]), 255)
def test_bins_keep_order_and_separate_what_there_is_room_for(column, max_bins):
    kind, values = column
    binner = learn(values, kind, max_bins)
    cuts, known = binner.features[0].cuts, {value for value in values if value is not None and value == value}
    assert list(cuts) == sorted(set(cuts)) and len(cuts) < max_bins
    assert bins(binner, values) == [bisect_left(cuts, v) + 1 if v in known else MISSING_BIN for v in values]
    used = set(bins(binner, list(known)))
    assert used == set(range(1, len(used) + 1))
    assert len(used) == len(known) if len(known) <= max_bins else len(used) >= 2
    assert learn(values[::-1], kind, max_bins) == binner


@given(st.lists(st.integers(1, 500), min_size=2, max_size=40), st.integers(2, 20), st.booleans())
def test_a_count_of_copies_stands_for_that_many_rows(copies, max_bins, categorical):
    values = np.arange(len(copies))
    counted = learn(values, "integer", max_bins, categorical, copies)
    assert counted == learn(values.repeat(copies), "integer", max_bins, categorical)
    assert counted.features[0].cuts


def test_bins_hold_about_equal_shares():
    """Each end of a bin may move by a quarter of it, to a rounder number."""
    values = np.random.default_rng(0).lognormal(0, 3, 51_000)
    below_each_cut = np.cumsum(np.bincount(bins(learn(values), values))[1:])
    np.testing.assert_allclose(below_each_cut, 200 * np.arange(1, 256), atol=52)


def test_a_dominant_value_takes_one_bin_and_leaves_the_rest():
    values = np.append(np.random.default_rng(0).normal(size=2000), np.zeros(98_000))
    sizes = np.sort(np.bincount(bins(learn(values), values))[1:])
    assert sizes[-1] == 98_000 and len(sizes) > 250 and sizes[-2] <= 13


def test_cuts_have_few_digits():
    assert learn([0.1234, 0.2871, 17.0, 1000.0]).features[0].cuts == (0.21, 9.0, 500.0)


@given(st.lists(st.none() | st.text(max_size=2), min_size=1), st.integers(2, 6))
def test_the_commonest_levels_get_a_bin_each(values, max_bins):
    binner = learn(values, "string", max_bins)
    levels, known = binner.features[0].cuts, set(values) - {None}
    assert len(levels) == min(len(known), max_bins - 1)
    assert all(values.count(kept) >= values.count(rare) for kept in levels for rare in known - set(levels))
    expected = [
        MISSING_BIN if v is None else levels.index(v) + 2 if v in levels else OTHER_BIN for v in values
    ]
    assert bins(binner, [*values, "never seen"]) == [*expected, OTHER_BIN]
    assert learn(values[::-1], "string", max_bins) == binner


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize(("trained", "scored"), [("integer", "number"), ("number", "integer")])
def test_integers_and_floats_stand_for_each_other(trained, scored, categorical):
    binner, values = learn([-2, 0, 1, 7], trained, categorical=categorical), [-3, -2, 0, 1, 7, 9, None]
    assert bins(binner, values, scored) == bins(binner, values)


def test_negative_zero_and_nan_as_levels():
    binner = learn([0.0, -0.0, 1.5, math.nan], categorical=True)
    assert bins(binner, [-0.0, 0.0, 1.5, math.nan, None, 2.0]) == [
        2,
        2,
        3,
        MISSING_BIN,
        MISSING_BIN,
        OTHER_BIN,
    ]


def test_a_long_tail_s_barely_seen_levels_are_pooled():
    values = pa.array(["common"] * 50 + [str(i // 3) for i in range(3000)])
    binner = learn_bins([InputColumn("x", "string", True)], [values], np.ones(len(values), int), 255)
    assert binner.features[0].cuts == ("common",)
