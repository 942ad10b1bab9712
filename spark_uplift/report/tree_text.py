"""A tree's rules and effects in words."""

import math
from collections.abc import Sequence
from html import escape
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import MISSING_BIN, OTHER_BIN
from spark_uplift.errors import listing

_MOST_LEVELS = 8


class OutlineNode(NamedTuple):
    depth: int
    condition: str  # What sets it apart from its sibling.
    rule: str  # Every condition from the root.
    rows: tuple[int, ...]  # By arm.
    control: float  # The expected outcome without treatment.
    effect: tuple[float, ...]  # By treatment, as are the interval's ends.
    lower: tuple[float, ...]
    upper: tuple[float, ...]
    leaf: int | None


def _shown(feature: Feature, value: Any) -> Any:
    """A cut or level in its column's own type."""
    if feature.kind == "date":
        return np.datetime64(value, "D")
    if feature.kind == "timestamp":
        return str(np.datetime64(value, "us")).removesuffix(".000000").replace("T", " ")
    if feature.kind == "boolean":
        return str(bool(value)).lower()
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value


def _describe_levels(feature: Feature, allowed: np.ndarray) -> str:
    # The side that takes rare and unseen levels can be listed only by what it leaves out.
    negated = allowed[OTHER_BIN]
    levels = [
        level for level, kept in zip(feature.cuts, allowed[OTHER_BIN + 1 :], strict=False) if kept != negated
    ]
    if not levels:
        return f"{feature.name} is not null" if negated else ""
    if feature.kind == "string":
        words = listing(levels, _MOST_LEVELS)
    else:
        words = listing([str(_shown(feature, level)) for level in levels], _MOST_LEVELS).replace("'", "")
    if len(levels) == 1:
        return f"{feature.name} {'!=' if negated else '='} {words}"
    return f"{feature.name} {'not in' if negated else 'in'} ({words})"


def _describe_range(feature: Feature, allowed: np.ndarray) -> str:
    inside = np.flatnonzero(allowed[MISSING_BIN + 1 : feature.n_bins])
    if not len(inside):
        return ""
    above = feature.cuts[inside[0] - 1] if inside[0] else None
    up_to = feature.cuts[inside[-1]] if inside[-1] < len(feature.cuts) else None
    if above is None and up_to is None:
        return f"{feature.name} is not null"
    if feature.kind == "boolean":
        return f"{feature.name} = {'false' if above is None else 'true'}"
    if above is None:
        return f"{feature.name} <= {_shown(feature, up_to)}"
    if up_to is None:
        return f"{feature.name} > {_shown(feature, above)}"
    return f"{_shown(feature, above)} < {feature.name} <= {_shown(feature, up_to)}"


def describe_bins(feature: Feature, allowed: np.ndarray) -> str:
    """The values in the `allowed` bins. Nulls are mentioned only if training met some."""
    values = (_describe_levels if feature.categorical else _describe_range)(feature, allowed)
    if not values:
        return f"{feature.name} is null"
    return f"({values} or null)" if allowed[MISSING_BIN] and feature.has_nulls else values


def _table(outline: Sequence[OutlineNode], arms: Sequence[str]) -> list[list[str]]:
    """A header and a row for each node, with as many digits as the narrowest interval deserves."""
    widths = [
        high - low for node in outline for low, high in zip(node.lower, node.upper, strict=True) if high > low
    ]
    digits = 1 - math.floor(math.log10(min(widths, default=0.01)))
    style = f"+,.{max(digits, 0)}f" if -6 < digits < 9 else "+.3g"
    # A left child follows its parent directly, so any other node is a right child.
    last = [False, *(node.depth <= before.depth for before, node in pairwise(outline))]
    table, stems = [["segment", "leaf", "rows", *(f"effect of {arm}" for arm in arms[1:])]], [""]
    for node, is_last in zip(outline, last, strict=True):
        branch = stems[node.depth - 1] + ("└─ " if is_last else "├─ ") if node.depth else ""
        if node.depth:
            stems[node.depth :] = [stems[node.depth - 1] + ("   " if is_last else "│  ")]
        effects = zip(node.rows[1:], node.effect, node.lower, node.upper, strict=True)
        table.append(
            [
                branch + node.condition,
                "" if node.leaf is None else str(node.leaf),
                f"{sum(node.rows):,}",
                *(
                    f"{effect:{style}} [{low:{style}}, {high:{style}}]" if rows else "no rows"
                    for rows, effect, low, high in effects
                ),
            ]
        )
    return table


def tree_text(outline: Sequence[OutlineNode], arms: Sequence[str]) -> str:
    table = _table(outline, arms)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    )


def tree_html(title: str, outline: Sequence[OutlineNode], arms: Sequence[str], remarks: Sequence[str]) -> str:
    rows = []
    for position, (first, *others) in enumerate(_table(outline, arms)):
        tag = "td" if position else "th"
        label = (
            f'<{tag} style="text-align:left;white-space:pre;font-family:monospace">{escape(first)}</{tag}>'
        )
        rows.append(f"<tr>{label}{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in others)}</tr>")
    return f"<p><b>{escape(title)}</b></p><table>{''.join(rows)}</table><p>{escape(' '.join(remarks))}</p>"
