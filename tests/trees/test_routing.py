import numpy as np
import oracle
from hypothesis import example, given
from hypothesis import strategies as st

from spark_uplift.bins.layout import LEVEL_SET_BYTES, NODE, NOTHING_RIGHT
from spark_uplift.trees.routing import Ensemble, Trees

SEEDS = st.integers(0, 2**32)


def random_trees(random, n_splits, categorical_share=0.2, n_trees=3, full=False):
    size = n_trees + 2 * n_splits
    nodes, left, leaves = np.zeros(size, NODE), np.full(size, -1), list(range(n_trees))
    for child in range(n_trees, size, 2):
        node = leaves.pop(0 if full else random.integers(len(leaves)))
        left[node], leaves = child, [*leaves, child, child + 1]
        if random.uniform() < categorical_share:
            nodes[node] = (0, random.integers(1, 9), random.integers(5), 0, NOTHING_RIGHT)
        else:
            nodes[node] = (0, 0, random.integers(5), random.integers(2), random.integers(255))
    level_sets = random.integers(0, 256, (9, LEVEL_SET_BYTES), np.uint8)
    level_sets[0] = 0
    return Trees.arranged(nodes, left, level_sets, np.arange(n_trees))[0]


def walked(trees, bins):
    """The leaves [tree, row], by moving every row down one level at a time until none moves."""
    right = np.array([trees.right_bins(index) for index in range(len(trees.nodes))])
    first = trees.start[:-1, None]
    node, before = first + np.zeros(bins.shape[1], int), None
    while not np.array_equal(node, before):
        values = bins[trees.nodes["feature"][node], np.arange(bins.shape[1])]
        node, before = first + trees.nodes["left"][node] + right[node, values], node
    return node


@given(SEEDS)
def test_the_bins_that_go_right(seed):
    trees = random_trees(np.random.default_rng(seed), 4)
    for index, node in enumerate(trees.nodes):
        assert list(trees.right_bins(index)) == [
            oracle.goes_right(node, trees.level_sets, v) for v in range(256)
        ]


@given(SEEDS, st.integers(0, 600), st.sampled_from([0, 0.02, 1]), st.sampled_from([0, 1, 63, 64, 191, 4097]))
@example(0, 1500, 0, 9000)
@example(1, 1600, 0.5, 9000)
def test_routing_is_a_plain_walk(seed, n_splits, categorical_share, n_rows):
    random = np.random.default_rng(seed)
    trees, bins = (
        random_trees(random, n_splits, categorical_share, full=seed % 2),
        random.integers(0, 256, (5, n_rows), np.uint8),
    )
    expected = walked(trees, bins)
    assert np.array_equal(trees.leaves(bins), expected)

    by_node = random.normal(size=(len(trees.nodes), 1 + seed % 9))
    ensemble = Ensemble(trees, by_node[trees.is_leaf], np.ones(trees.is_leaf.sum()))
    np.testing.assert_allclose(ensemble.add_up(bins), by_node[expected].sum(axis=0), atol=1e-12)


@given(SEEDS, st.integers(0, 60))
def test_parts_join_up_again(seed, n_splits):
    trees = random_trees(np.random.default_rng(seed), n_splits)
    joined = Trees.join([trees.part(0, 1), trees.part(1, 3)])
    assert all(
        np.array_equal(getattr(joined, name), getattr(trees, name))
        for name in ("nodes", "start", "level_sets")
    )


@given(SEEDS, st.integers(0, 60))
def test_a_pruned_tree_stops_each_row_at_its_first_collapsed_node(seed, n_splits):
    random = np.random.default_rng(seed)
    trees, bins = random_trees(random, n_splits), random.integers(0, 256, (5, 50), np.uint8)
    collapse = random.uniform(size=len(trees.nodes)) < 0.2
    pruned, origin = trees.pruned(collapse)
    for leaf, stop in zip(trees.leaves(bins).ravel(), origin[pruned.leaves(bins).ravel()], strict=True):
        path = [leaf]
        while trees.parent[path[0]] != path[0]:
            path.insert(0, trees.parent[path[0]])
        assert stop == next((node for node in path if collapse[node]), leaf)
        assert trees.depth[leaf] == len(path) - 1
