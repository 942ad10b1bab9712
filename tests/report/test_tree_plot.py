from itertools import combinations

from matplotlib.backends.backend_agg import FigureCanvasAgg

from spark_uplift.report.tree_plot import plot_tree
from spark_uplift.report.tree_text import OutlineNode


def full_outline(depth, n_treatments, at=0):
    effects = [tuple(at + k + shift for k in range(n_treatments)) for shift in (0, -1, 1)]
    condition = "price in ('$1', '$\\\\frac') and a long condition that must be wrapped and then cut short"
    node = OutlineNode(
        at, condition, "", (1000,) * (n_treatments + 1), 0.0, *effects, 0 if at == depth else None
    )
    return [node] + (full_outline(depth, n_treatments, at + 1) * 2 if at < depth else [])


def test_boxes_do_not_overlap():
    figure = plot_tree(full_outline(3, 2), ["none", "_mail", "$5 off $50"])
    FigureCanvasAgg(figure).draw()
    boxes = [text.get_bbox_patch().get_window_extent() for text in figure.axes[0].texts]
    assert len(boxes) == 15 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert len(figure.axes[1].get_legend().get_texts()) == 2


def test_a_large_tree_is_cut_and_says_so():
    labels = [text.get_text() for text in plot_tree(full_outline(8, 1), ["0", "1"]).axes[0].texts]
    assert len(labels) == 63 and sum("split further" in label for label in labels) == 32


def test_a_single_leaf_is_drawn():
    assert plot_tree(full_outline(0, 1), ["0", "1"]).png().startswith(b"\x89PNG")
