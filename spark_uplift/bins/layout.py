"""The shapes and codes that every stage shares.

A *cell* is a few int64 sums over some rows, one in each *channel* (see `trees.targets`). A node's sums are
`[arm, channel]`, and a histogram is `[node, feature, arm, bin, channel]`. Arm 0 is the control.
"""

import numpy as np

ROWS, WEIGHT = range(2)  # Every cell's first channels.
SUM, SQUARES = range(2, 4)  # Those that follow in the sums of one outcome.

N_BINS = 256
MISSING_BIN = 0
OTHER_BIN = 1  # In a categorical feature: the rare levels, and those unseen in training.

# Every sample of rows (an honest half, a fold, a tree's draw) is a set of bags, held as a 64-bit mask.
# A bag is four buckets, the independent groups of rows whose spread gives a leaf's variance.
N_BAGS = 64
N_BUCKETS = 256
BUCKETS_PER_BAG = N_BUCKETS // N_BAGS

# A row's shard key is independent of its bag. It picks samples and shards that need not keep a unit together.
N_SHARD_KEYS = 1 << 16

# A row goes right if uint8(bin - shift) > threshold, or if its bin is in the node's set of levels.
# A shift of 1 wraps the missing bin round to 255. A leaf is its own left child and sends nothing right.
NODE = np.dtype([("left", "u4"), ("levels", "u4"), ("feature", "u2"), ("shift", "u1"), ("threshold", "u1")])
NOTHING_RIGHT = 255
LEVEL_SET_BYTES = N_BINS // 8

SPLIT = np.dtype(
    [
        ("gain", "f8"),  # Minus infinity where no split is allowed.
        ("feature", "u2"),
        ("shift", "u1"),
        ("threshold", "u1"),
        ("right_levels", "u1", (LEVEL_SET_BYTES,)),
    ],
    align=True,
)


def bag_masks(member: np.ndarray) -> np.ndarray:
    """Masks from booleans of shape [..., bag]."""
    return np.bitwise_or.reduce(member.astype(np.uint64) << np.arange(N_BAGS, dtype=np.uint64), axis=-1)


def bag_members(masks: np.ndarray) -> np.ndarray:
    """Booleans of shape [..., bag] from masks."""
    return (masks[..., None] >> np.arange(N_BAGS, dtype=np.uint64) & np.uint64(1)).astype(bool)
