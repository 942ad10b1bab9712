"""The search for rules against brute force."""

from functools import cache
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ScatteredSnapshot

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.layout import N_BAGS
from spark_uplift.tables.snapshot import LocalSnapshot
from spark_uplift.trees.policy_search import NO_FOLD, Search, flattened

ONE_FOLD = np.zeros(N_BAGS, int)


def cells(block):
    return np.stack([np.ones(len(block)), *block.extra.values()])


def problem(bins, gains, categorical, min_leaf=1, noise=0.0):
    n = bins.shape[1]
    extra = {str(k): own.astype(float) for k, own in enumerate(gains)}
    buckets = (np.arange(n) * 256 // n).astype(np.uint8)
    block = Block(
        bins.astype(np.uint8), *np.zeros((2, n), np.uint8), buckets, np.zeros(n, np.uint16), extra=extra
    )
    profile = BinProfile(bins.max(axis=1) + 2, np.array(categorical), None, None)
    return block, Search(profile, cells, len(gains) + 1, min_leaf, noise)


def drawn(seed):
    """Bin 0 is a missing value."""
    random = np.random.default_rng(seed)
    n, n_features = random.integers(1, 40), random.integers(1, 4)
    bins = np.array(
        [random.integers(random.integers(2), random.integers(2, 6), n) for _ in range(n_features)]
    )
    gains = random.integers(-9, 9, (random.integers(1, 4), n))
    return bins, gains, random.random(n_features) < 0.4, int(random.integers(1, 5))


def brute_force(bins, gains, categorical, min_leaf, depth, n_leaves):
    lefts = []
    for own, is_category in zip(bins, categorical, strict=True):
        if is_category:
            lefts += [np.isin(own, some) for size in range(1, 5) for some in combinations(set(own), size)]
        else:
            lefts += [
                (own <= cut) & ((own > 0) | with_missing)
                for cut in set(own)
                for with_missing in (True, False)
            ]
    lefts = [frozenset(np.flatnonzero(left).tolist()) for left in lefts]

    @cache
    def best(rows, depth, n_leaves):
        options = [0, *gains[:, list(rows)].sum(axis=1)]
        for left in lefts if depth else ():
            if min(len(rows & left), len(rows - left)) >= min_leaf:
                options += [
                    best(rows & left, depth - 1, size) + best(rows - left, depth - 1, n_leaves - size)
                    for size in range(1, n_leaves)
                ]
        return max(options)

    return best(frozenset(range(bins.shape[1])), depth, n_leaves)


def earned(root, block, search):
    """By routing the rows down the tree as a model would. Also gives the leaves' rows."""
    tree = flattened(root, search.profile.categorical)
    leaves = tree.leaves(block.bins)[0]
    sums = np.array([cells(block)[:, leaves == leaf].sum(axis=1) for leaf in np.flatnonzero(tree.is_leaf)])
    return sums[:, 1:].max(axis=1).clip(0).sum(), sums[:, 0]


@given(st.integers(0, 2**32), st.integers(1, 2))
def test_each_size_of_tree_earns_what_brute_force_does(seed, depth):
    block, search = problem(*(parts := drawn(seed)))
    (family,) = search.run(LocalSnapshot([block]), ONE_FOLD, depth)
    assert len(family) == 2**depth
    for n_leaves, (gain, root) in enumerate(family, 1):
        found, rows = earned(root, block, search)
        assert gain == found == brute_force(*parts, depth, n_leaves)
        assert len(rows) <= n_leaves and (root is None or rows.min() >= search.min_leaf)


@given(st.integers(0, 2**32))
def test_a_deeper_tree_earns_what_it_claims_and_no_less_than_depth_two(seed):
    block, search = problem(*drawn(seed))
    (shallow,), (deep,) = (search.run(LocalSnapshot([block]), ONE_FOLD, depth) for depth in (2, 4))
    assert all(ours >= theirs for (ours, _), (theirs, _) in zip(deep, shallow, strict=False))
    for n_leaves, (gain, root) in enumerate(deep, 1):
        found, rows = earned(root, block, search)
        assert gain == found and len(rows) <= n_leaves


@pytest.mark.parametrize("depth", [2, 3])
def test_a_fold_s_family_is_that_of_the_other_folds_rows_wherever_they_are(depth):
    random = np.random.default_rng(1)
    block, search = problem(
        random.integers(0, 6, (3, 500)), random.integers(-9, 9, (2, 500)), [False, True, False]
    )
    folds = np.where(np.arange(N_BAGS) < 48, np.arange(N_BAGS) // 16, NO_FOLD)
    scattered = ScatteredSnapshot([block.take(rows) for rows in np.array_split(np.arange(500), 7)])
    for left_out, family in enumerate(search.run(scattered, folds, depth), -1):
        rows = block.take(np.flatnonzero(~np.isin(folds[block.bag], (left_out, NO_FOLD))))
        (alone,) = search.run(LocalSnapshot([rows]), ONE_FOLD, depth)
        assert [gain for gain, _ in family] == [gain for gain, _ in alone]


def test_many_levels_are_found_where_they_matter_and_do_not_win_by_luck():
    random = np.random.default_rng(0)
    bins, noise = (
        np.array([random.integers(2, 62, 20_000), random.integers(1, 3, 20_000)]),
        random.normal(size=20_000),
    )
    for signal, feature in ((0.5 - (bins[0] % 3 > 0), 0), (0.04 * (-1) ** bins[1], 1)):
        block, search = problem(bins, (100 * (signal + noise)).round()[None], [True, False], noise=100.0)
        _, root = search.run(LocalSnapshot([block]), ONE_FOLD, 1)[0][1]
        assert root.feature == feature
        assert abs(np.corrcoef(root.goes_left[bins[feature]], signal)[0, 1]) == pytest.approx(1)
