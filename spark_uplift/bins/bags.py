"""Giving each row a bucket and a shard key that do not depend on where or when the row is read.

With an id, the bucket is a hash of it. Without one, a hash of the row's content alone would put all
identical rows on one side of every sample split and bias both sides. So the copies of each distinct
row are numbered, and the number is hashed too; as the copies are identical, their order is immaterial.
"""

from dataclasses import replace

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.layout import N_BAGS, bag_masks
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.numerics.jit import kernel


def _with_labels(block: Block, bucket_hashes: np.ndarray, shard_hashes: np.ndarray) -> Block:
    bucket, shard_key = (bucket_hashes >> np.uint64(56)).astype(np.uint8), shard_hashes.astype(np.uint16)
    return replace(block, bucket=bucket, shard_key=shard_key, _derived={})


def labelled_by_id(block: Block, id_hashes: np.ndarray, seed: int) -> Block:
    units = hash_of(seed, id_hashes)
    return _with_labels(block, units, units ^ block.content_hashes())


def labelled_by_content(block: Block) -> Block:
    """Until their copies are numbered, identical rows share their labels, and so can be brought together."""
    hashes = block.content_hashes()
    return _with_labels(block, hashes, hashes)


def row_keys(block: Block) -> np.ndarray:
    """Equal for the rows that are copies of each other, labels included. Never zero."""
    labels = block.shard_key.astype(np.uint64) << np.uint64(8) | block.bucket
    return hash_of(block.content_hashes(), labels) | np.uint64(1)


def labelled_as_first_copies(block: Block, seed: int) -> Block:
    """The labels that a CopyNumberer gives to rows that have no other copy."""
    hashes = hash_of(seed, row_keys(block), 0)
    return _with_labels(block, hashes, hashes)


@kernel
def _count_in(keys: np.ndarray, amounts: np.ndarray, table: np.ndarray, before: np.ndarray) -> int:
    """Add to an open-addressed table of (key, count), noting each count before. Returns the new keys."""
    mask = np.uint64(len(table) - 1)
    added = 0
    for i in range(len(keys)):
        slot = (keys[i] >> np.uint64(1)) & mask
        while table[slot, 0] != 0 and table[slot, 0] != keys[i]:
            slot = (slot + np.uint64(1)) & mask
        added += table[slot, 0] == 0
        table[slot, 0] = keys[i]
        before[i] = table[slot, 1]
        table[slot, 1] += amounts[i]
    return added


class CopyNumberer:
    """Labels rows by their copy number. One numberer must see all the copies of a row."""

    def __init__(self, seed: int, keep_buckets: bool) -> None:
        self._seed, self._keep_buckets = seed, keep_buckets
        self._table = np.zeros((1, 2), np.uint64)
        self._n_keys = 0

    def _count(self, keys: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        before = np.empty_like(keys)
        self._n_keys += _count_in(keys, amounts, self._table, before)
        return before

    def label(self, block: Block) -> Block:
        if (needed := 3 * (self._n_keys + len(block)) // 2) >= len(self._table):
            keys, counts = self._table[self._table[:, 0] != 0].T.copy()
            self._table, self._n_keys = np.zeros((1 << needed.bit_length(), 2), np.uint64), 0
            self._count(keys, counts)
        keys = row_keys(block)
        hashes = hash_of(self._seed, keys, self._count(keys, np.ones_like(keys)))
        labelled = _with_labels(block, hashes, hashes)
        return replace(labelled, bucket=block.bucket) if self._keep_buckets else labelled


def draw_bags(allowed: np.ndarray, count: int, *keys: np.ndarray | int) -> np.ndarray:
    """For each key, a mask of `count` random bags among those where `allowed[..., bag]` holds."""
    hashes = hash_of(*(np.asarray(key)[..., None] for key in keys), np.arange(N_BAGS)) >> np.uint64(1)
    ranks = np.where(allowed, hashes, np.uint64(2**63)).argsort(axis=-1).argsort(axis=-1)
    return bag_masks((ranks < count) & allowed)


def split_bags(bags: np.ndarray, n_parts: int) -> np.ndarray:
    """Masks that divide the listed bags evenly."""
    return bag_masks(np.stack([np.isin(np.arange(N_BAGS), bags[part::n_parts]) for part in range(n_parts)]))
