"""A picture of a tree: the root on the left, and each leaf on its own line beside its effects."""

from collections.abc import Sequence
from textwrap import fill, shorten
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes

from spark_uplift.report.findings import Units
from spark_uplift.report.style import HARMED, HELPED, INK, MUTED, RULE, Picture, literal
from spark_uplift.report.tree_text import OutlineNode

_MOST_LEAVES = 32
_MOST_DEPTH = 8
_MOST_TREATMENTS, _MOST_NUMBERED = 10, 4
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


class _Outcome(NamedTuple):
    sign: int  # -1 where lower is better.
    units: Units
    actions: Sequence[str]  # By leaf, for a tree of rules.

    def colour(self, node: OutlineNode) -> str:
        worst, best = (node.lower, node.upper)[:: self.sign]
        if any(self.sign * end > 0 for end in worst):
            return HELPED
        return HARMED if all(self.sign * end < 0 for end in best) else MUTED

    def summary(self, node: OutlineNode) -> str:
        """A rule's action, or else the effect of the best treatment that the node's rows had."""
        if self.actions:
            return (
                ""
                if node.leaf is None
                else literal(shorten(f"give {self.actions[node.leaf]}", 26, placeholder=" …"))
            )
        had = [effect for effect, rows in zip(node.effect, node.rows[1:], strict=True) if rows] or node.effect
        best = max(had, key=lambda effect: self.sign * effect)
        return f"{'best ' * (len(node.effect) > 1)}effect {self.units.number(best, '+')}"


def _draw_branches(axes: Axes, nodes: Sequence[OutlineNode], width: int, outcome: _Outcome) -> None:
    lines, children = _layout(nodes)
    for node, line, below in zip(nodes, lines, children, strict=True):
        end = node.depth + 1 if below else width
        axes.plot([node.depth + 0.5, end], [line, line], color=MUTED if below else RULE, linewidth=1)
        if node.depth:
            axes.plot([node.depth, node.depth + 0.5], [line, line], color=MUTED, linewidth=1)
        if below:
            axes.plot([end, end], [lines[below[0]], lines[below[-1]]], color=MUTED, linewidth=1)
        end_name = "rule" if outcome.actions else "leaf"
        kind = "" if below else "split further, " if node.leaf is None else f"{end_name} {node.leaf}, "
        condition = literal(fill(node.condition, 22, max_lines=2, placeholder=" …"))
        box = {
            "boxstyle": "round,pad=0.35",
            "facecolor": "white",
            "edgecolor": MUTED if below else outcome.colour(node),
        }
        label = f"{condition}\n{kind}{sum(node.rows):,} rows\n{outcome.summary(node)}".rstrip()
        axes.text(node.depth + 0.5, line, label, ha="center", va="center", fontsize=8, color=INK, bbox=box)
    axes.set_xlim(0, width)
    axes.axis("off")


def _draw_effects(
    axes: Axes, ends: Sequence[OutlineNode], treatments: Sequence[str], outcome: _Outcome
) -> None:
    shown = treatments[:_MOST_TREATMENTS]
    marks, scale = {}, 100 if outcome.units.percent else 1
    for line, node in enumerate(ends):
        for i in range(len(shown)):
            y = line + (i - (len(shown) - 1) / 2) * min(0.25, 0.7 / len(shown))
            colour = outcome.colour(node) if len(shown) == 1 else colormaps["tab10"](i)
            if node.rows[i + 1]:  # Else the effect is another node's.
                lower, effect, upper = (scale * own[i] for own in (node.lower, node.effect, node.upper))
                axes.plot([lower, upper], [y, y], color=colour, linewidth=1.6)
                axes.plot(effect, y, "o", color=colour, markersize=5)
                if len(shown) <= _MOST_NUMBERED:
                    text = outcome.units.number(node.effect[i], "+")
                    place: dict[str, Any] = {"xycoords": axes.get_yaxis_transform(), "va": "center"}
                    axes.annotate(text, (1.02, y), color=colour, fontsize=8, **place)
            (marks[i],) = axes.plot([], [], "o", color=colour, markersize=5)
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


def plot_tree(
    outline: Sequence[OutlineNode],
    arms: Sequence[str],
    higher_is_better: bool = True,
    outcome: str = "",
    binary: bool = False,
    actions: Sequence[str] = (),
) -> Picture:
    """Draw a depth-first outline. A tree too large to read is cut at the deepest level that fits.

    With each leaf's `actions`, the outline's effects are net gains.
    """
    depth = _readable_depth(outline)
    nodes = [node for node in outline if node.depth <= depth]
    ends = [node for node in nodes if node.depth == depth or node.leaf is not None]
    widths = [_COLUMN_INCHES * (depth + 1), 3.4]
    figure = Picture(figsize=(sum(widths), 1.1 + 0.78 * len(ends)), layout="constrained", facecolor="white")
    branches, effects = figure.subplots(1, 2, sharey=True, width_ratios=widths)
    units = Units.of((effect for node in nodes for effect in node.effect), binary)
    reading = _Outcome(1 if higher_is_better else -1, units, actions)
    _draw_branches(branches, nodes, depth + 1, reading)
    _draw_effects(effects, ends, arms[1:], reading)
    what = "Net gain per row" if actions else f"Effect{f' on {outcome}' * bool(outcome)} over “{arms[0]}”"
    x_label = f"{what}{', in points' * binary}, with interval"
    effects.set_xlabel(literal(fill(x_label, 44)), color=MUTED, fontsize=9)
    effects.set_ylim(len(ends) - 0.45, -0.55)
    return figure
