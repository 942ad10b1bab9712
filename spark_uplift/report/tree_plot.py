"""A picture of a tree: the root on the left, and each leaf on its own line beside its effects."""

from collections.abc import Sequence
from textwrap import fill
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes

from spark_uplift.report.findings import Units
from spark_uplift.report.style import HARMED, HELPED, INK, MUTED, RULE, Picture, literal
from spark_uplift.report.tree_text import OutlineNode

_MOST_LEAVES = 32
_MOST_DEPTH = 8
_MOST_TREATMENTS = 10
_COLUMN_INCHES = 1.75


def _readable_depth(outline: Sequence[OutlineNode]) -> int:
    """The deepest level at which the tree, cut there, still fits a page."""

    def n_ends(depth: int) -> int:
        return sum(node.depth == depth or (node.depth < depth and node.leaf is not None) for node in outline)

    deepest = min(max(node.depth for node in outline), _MOST_DEPTH)
    return max(depth for depth in range(deepest + 1) if n_ends(depth) <= _MOST_LEAVES)


def _layout(nodes: Sequence[OutlineNode]) -> tuple[list[float], list[list[int]]]:
    """Each node's line and children. An inner node sits midway between its children."""
    children: list[list[int]] = [[] for _ in nodes]
    path: list[int] = []
    for i, node in enumerate(nodes):
        path[node.depth :] = [i]
        if node.depth:
            children[path[-2]].append(i)
    lines = [0.0] * len(nodes)
    for line, i in enumerate(i for i in range(len(nodes)) if not children[i]):
        lines[i] = line
    for i in reversed(range(len(nodes))):
        if children[i]:
            lines[i] = sum(lines[child] for child in children[i]) / len(children[i])
    return lines, children


def _colour(node: OutlineNode) -> str:
    return HELPED if max(node.lower) > 0 else HARMED if max(node.upper) < 0 else MUTED


def _draw_branches(axes: Axes, nodes: Sequence[OutlineNode], width: int) -> None:
    lines, children = _layout(nodes)
    for node, line, below in zip(nodes, lines, children, strict=True):
        end = node.depth + 1 if below else width
        axes.plot([node.depth + 0.5, end], [line, line], color=MUTED if below else RULE, linewidth=1)
        if node.depth:
            axes.plot([node.depth, node.depth + 0.5], [line, line], color=MUTED, linewidth=1)
        if below:
            axes.plot([end, end], [lines[below[0]], lines[below[-1]]], color=MUTED, linewidth=1)
        kind = "" if below else "split further, " if node.leaf is None else f"leaf {node.leaf}, "
        condition = literal(fill(node.condition, 22, max_lines=2, placeholder=" …"))
        box = {
            "boxstyle": "round,pad=0.35",
            "facecolor": "white",
            "edgecolor": MUTED if below else _colour(node),
        }
        label = f"{condition}\n{kind}{sum(node.rows):,} rows"
        axes.text(node.depth + 0.5, line, label, ha="center", va="center", fontsize=8, color=INK, bbox=box)
    axes.set_xlim(0, width)
    axes.axis("off")


def _draw_effects(axes: Axes, ends: Sequence[OutlineNode], treatments: Sequence[str]) -> None:
    shown = treatments[:_MOST_TREATMENTS]
    units = Units.of(effect for node in ends for effect in node.effect)
    marks = {}
    for line, node in enumerate(ends):
        for i in range(len(shown)):
            y = line + (i - (len(shown) - 1) / 2) * min(0.25, 0.7 / len(shown))
            colour = _colour(node) if len(shown) == 1 else colormaps["tab10"](i)
            if node.rows[i + 1]:  # Else the effect is another node's.
                axes.plot([node.lower[i], node.upper[i]], [y, y], color=colour, linewidth=1.6)
                axes.plot(node.effect[i], y, "o", color=colour, markersize=5)
            (marks[i],) = axes.plot([], [], "o", color=colour, markersize=5)
        if len(shown) == 1:
            label = units.number(node.effect[0], "+")
            axes.annotate(
                label, (node.effect[0], line), (0, 6), textcoords="offset points", ha="center", fontsize=8
            )
    if len(shown) > 1:
        labels = [literal(f" {arm}") for arm in shown]  # A leading underscore would hide a label.
        title = None if shown == treatments else f"The first {len(shown)} of {len(treatments)} treatments"
        style: dict[str, Any] = {"frameon": False, "fontsize": 8, "ncols": 2, "bbox_to_anchor": (0.5, 1)}
        axes.legend(list(marks.values()), labels, title=title, loc="lower center", **style)
    axes.axvline(0, color=MUTED, linewidth=0.8)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, colors=MUTED, labelsize=8, labelleft=False)
    axes.grid(axis="x", color=RULE, linewidth=0.6)
    axes.margins(x=0.12)
    axes.locator_params(axis="x", nbins=5)


def plot_tree(outline: Sequence[OutlineNode], arms: Sequence[str]) -> Picture:
    """Draw a depth-first outline. A tree too large to read is cut at the deepest level that fits."""
    depth = _readable_depth(outline)
    nodes = [node for node in outline if node.depth <= depth]
    ends = [node for node in nodes if node.depth == depth or node.leaf is not None]
    widths = [_COLUMN_INCHES * (depth + 1), 3.2]
    figure = Picture(figsize=(sum(widths), 1.1 + 0.62 * len(ends)), layout="constrained", facecolor="white")
    branches, effects = figure.subplots(1, 2, sharey=True, width_ratios=widths)
    _draw_branches(branches, nodes, depth + 1)
    _draw_effects(effects, ends, arms[1:])
    effects.set_xlabel(literal(fill(f"Effect over “{arms[0]}”, with interval", 44)), color=MUTED, fontsize=9)
    effects.set_ylim(len(ends) - 0.45, -0.55)
    return figure
