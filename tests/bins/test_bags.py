from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from spark_uplift.bins.bags import draw_bags, labelled_by_id, split_bags, with_copies_numbered
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.layout import N_BAGS, N_BUCKETS, bag_members
from spark_uplift.numerics.hashes import hash_of


def block_of(values):
    zeros = np.zeros(len(values), np.uint8)
    return Block(zeros[None], zeros, np.array(values, float), zeros, zeros.astype(np.uint16))


def labels(batches):
    blocks = with_copies_numbered(map(block_of, batches), 0, keep_buckets=False)
    return Counter(
        row for block in blocks for row in zip(block.outcome, block.bucket, block.shard_key, strict=True)
    )


def test_the_hash_is_splitmix64():
    assert hash_of([0, 0x9E3779B97F4A7C15 - 2**64]).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@given(st.lists(st.lists(st.integers(0, 30), min_size=1), min_size=1))
def test_labels_depend_on_neither_order_nor_batches(batches):
    assert labels(batches) == labels([sorted(value for batch in batches for value in batch)])


def test_copies_of_one_row_spread_like_independent_rows():
    (block,) = with_copies_numbered([block_of(np.ones(50_000))], 0, keep_buckets=False)
    assert 0.001 < stats.chisquare(np.bincount(block.bucket, minlength=N_BUCKETS)).pvalue < 0.999
    assert stats.chi2_contingency(np.histogram2d(block.bucket, block.shard_key, 8)[0]).pvalue > 0.001


def test_the_rows_of_a_unit_share_a_bucket_that_the_seed_moves():
    ids = np.arange(5000).repeat(4)
    one, other = (labelled_by_id(block_of(np.arange(len(ids)) % 3), ids, seed) for seed in (0, 1))
    assert not np.ptp(one.bucket.reshape(-1, 4), axis=1).any()
    assert np.mean(one.bucket == other.bucket) < 0.01
    assert np.array_equal(next(with_copies_numbered([one], 0, keep_buckets=True)).bucket, one.bucket)


@given(st.sets(st.integers(0, N_BAGS - 1), min_size=1), st.integers(0, N_BAGS))
def test_a_draw_takes_each_allowed_bag_equally_often(bags, count):
    allowed = np.isin(np.arange(N_BAGS), list(bags))
    drawn, size = bag_members(draw_bags(allowed, count, 7, np.arange(1000))), min(count, len(bags))
    assert (drawn.sum(axis=1) == size).all() and not drawn[:, ~allowed].any()
    np.testing.assert_allclose(drawn[:, allowed].mean(axis=0), size / len(bags), atol=0.08)


def test_folds_divide_their_bags():
    folds = bag_members(split_bags(np.arange(32, 64), 4))
    assert folds.sum(axis=1).tolist() == [8] * 4 and folds.sum(axis=0).tolist() == [0] * 32 + [1] * 32
