import numpy as np

from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import LEVEL_SET_BYTES, NODE, NOTHING_RIGHT
from spark_uplift.models.rules import node_rules
from spark_uplift.trees.routing import Trees


def test_each_tree_s_nodes_get_their_condition_and_rule():
    features = [Feature(name, name, "integer", False, (10, 20)) for name in "ab"]
    # By node: its left child, its feature and its threshold.
    splits = {0: (1, 0, 1), 2: (3, 1, 2), 3: (5, 0, 2)}
    rows = [splits.get(node, (node, 0, NOTHING_RIGHT)) for node in range(7)]
    nodes = np.array([(left, 0, feature, 0, threshold) for left, feature, threshold in rows], NODE)
    tree = Trees(nodes, np.array([0, 7]), np.zeros((1, LEVEL_SET_BYTES), np.uint8))
    assert node_rules(Trees.join([tree, tree]), features) == 2 * [
        ("all rows", "all rows"),
        ("a <= 10", "a <= 10"),
        ("a > 10", "a > 10"),
        ("b <= 20", "a > 10 and b <= 20"),
        ("b > 20", "a > 10 and b > 20"),
        ("10 < a <= 20", "10 < a <= 20 and b <= 20"),
        ("a > 20", "a > 20 and b <= 20"),
    ]
