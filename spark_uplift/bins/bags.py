"""Giving each row a bucket and a shard key that do not depend on where or when the row is read.

With an id, the bucket is a hash of it. Without one, a hash of the row's content alone would put all
identical rows on one side of every sample split and bias both sides. So the copies of each distinct
row are numbered, and the number is hashed too; as the copies are identical, their order is immaterial.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.layout import N_BAGS, bag_masks
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.tables.copies import CopyCounter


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


def with_copies_numbered(blocks: Iterable[Block], seed: int, keep_buckets: bool) -> Iterator[Block]:
    """Labelled by their copy numbers. `blocks` must hold every copy of each of their rows."""
    counter = CopyCounter()
    for block in blocks:
        labels = block.shard_key.astype(np.uint64) << np.uint64(8) | block.bucket
        keys = hash_of(block.content_hashes(), labels) | np.uint64(1)
        hashes = hash_of(seed, keys, counter.count(keys))
        labelled = _with_labels(block, hashes, hashes)
        yield replace(labelled, bucket=block.bucket) if keep_buckets else labelled


def draw_bags(allowed: np.ndarray, count: int, *keys: np.ndarray | int) -> np.ndarray:
    """For each key, a mask of `count` random bags among those where `allowed[..., bag]` holds."""
    hashes = hash_of(*(np.asarray(key)[..., None] for key in keys), np.arange(N_BAGS)) >> np.uint64(1)
    ranks = np.where(allowed, hashes, np.uint64(2**63)).argsort(axis=-1).argsort(axis=-1)
    return bag_masks((ranks < count) & allowed)


def split_bags(bags: np.ndarray, n_parts: int) -> np.ndarray:
    """Masks that divide the listed bags evenly."""
    return bag_masks(np.stack([np.isin(np.arange(N_BAGS), bags[part::n_parts]) for part in range(n_parts)]))
