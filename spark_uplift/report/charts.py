"""Pictures of an evaluation. `result` is an evaluation.results.Evaluation."""

from functools import partial
from textwrap import fill, shorten
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from spark_uplift.errors import InputError, suggestion
from spark_uplift.report.findings import Units, effect_unit, is_withheld, label
from spark_uplift.report.style import (
    HARMED,
    HELPED,
    INK,
    MODEL,
    MUTED,
    RIVAL,
    WIDE,
    Picture,
    literal,
    new_axes,
)


def _share_treated(check: Any) -> str:
    return f"Share of {label(check, 'rows')} treated, the model's favourites first"


def _band(axes: Axes, x: Any, table: Any, name: str, scale: float, level: float) -> None:
    axes.plot(x, table[name] * scale, color=MODEL, linewidth=2, label="Model", zorder=3)
    lower, upper = table[f"{name}_lower"] * scale, table[f"{name}_upper"] * scale
    axes.fill_between(
        x, lower, upper, color=MODEL, alpha=0.15, linewidth=0, label=f"{level * 100:g}% interval"
    )


def _chord(axes: Axes, x: Any, y: Any) -> None:
    axes.plot(x.iloc[[0, -1]], y.iloc[[0, -1]], color=MUTED, linestyle="--", linewidth=1.2, label="Random")


def _legend(axes: Axes) -> None:
    n_columns = 4 if axes.figure.bbox.width >= WIDE * axes.figure.dpi else 2
    axes.legend(
        frameon=False, fontsize=9, labelcolor=INK, ncols=n_columns, loc="lower left", bbox_to_anchor=(0, 1)
    )


def _curve(result: Any, width: float, name: str, title: str) -> Picture:
    check, curve = result.experiment, result.curve
    outcome = label(check, check.outcome)
    if name == "response":
        scale, y_label = (100, f"Mean {outcome}, %") if check.binary else (1, f"Mean {outcome}")
    else:
        way = "Extra" if check.higher_is_better else "Fall in"
        scale, y_label = 1000, f"{way} {outcome} per 1,000 {label(check, 'rows')}"
    figure, axes = new_axes(title, _share_treated(check), y_label, width)
    _band(axes, curve["fraction"], curve, name, scale, check.level)
    _chord(axes, curve["fraction"], curve[name] * scale)
    if result.rival_curve is not None:
        rival = literal(shorten(f"Rival: {result.rival}", 30))
        axes.plot(curve["fraction"], result.rival_curve[name] * scale, color=RIVAL, label=rival)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlim(0, 1)
    _legend(axes)
    return figure


def _deciles(result: Any, width: float) -> Picture:
    check, table = result.experiment, result.deciles
    scale = 100 if check.binary else 1
    figure, axes = new_axes(
        "Predicted and observed effect, by decile",
        f"Share of {label(check, 'rows')}, the model's favourites first",
        f"Effect on {effect_unit(check)}",
        width,
    )
    middles, observed = (table["start"] + table["end"]) / 2, table["observed"] * scale
    axes.bar(
        middles, observed, np.maximum(table["share"] - 0.012, 0.003), color=MODEL, alpha=0.3, label="Observed"
    )
    margins = table["observed_upper"] * scale - observed
    interval = f"{check.level * 100:g}% interval"
    axes.errorbar(middles, observed, margins, fmt="none", color=MODEL, linewidth=1.2, label=interval)
    # A rival's score may be a rank or a probability, which would flatten the bars.
    if table["predicted"].abs().max() <= 5 * np.abs(table.filter(like="observed").values).max():
        axes.plot(middles, table["predicted"] * scale, "D", color=INK, markersize=5, label="Predicted")
    axes.axhline(0, color=MUTED, linewidth=0.8)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlim(0, 1)
    axes.grid(False, axis="x")
    _legend(axes)
    return figure


def _segments(result: Any, width: float) -> Picture:
    check, table = result.experiment, result.segments
    if table is None:
        raise InputError("There are no segments: the score is flat, or evaluate was given no feature_cols.")
    scale, x_label = 100 if check.binary else 1, f"Observed effect on {effect_unit(check)}"
    figure, axes = new_axes("Who responds", x_label, "", width, height=1.3 + 0.5 * len(table))
    colours = {} if is_withheld(result) else {"helped": HELPED, "harmed": HARMED}
    for y, row in enumerate(table.itertuples()):
        margin = (row.observed_upper - row.observed) * scale
        axes.errorbar(row.observed * scale, y, xerr=margin, fmt="o", color=colours.get(row.finding, MUTED))
    labels = [literal(fill(f"{row.rule} ({row.share:.0%})", 46, max_lines=3)) for row in table.itertuples()]
    axes.set_yticks(range(len(table)), labels, color=INK)
    axes.set_ylim(len(table) - 0.5, -0.5)
    axes.axvline(0, color=MUTED, linewidth=0.8)
    return figure


def _profit(result: Any, width: float) -> Picture:
    table = result.profit
    if table is None:
        raise InputError("There is no profit to draw. Give evaluate a value and a cost.")
    free, level = table["budget"].iloc[-1] == 0, result.experiment.level
    x_label = "Share treated" if free else "Budget, spent where the model expects the best return first"
    title = f"Profit against {'share treated' if free else 'budget'}"
    figure, axes = new_axes(title, x_label, "Profit over treating nobody", width)
    x = table["fraction" if free else "budget"]
    _band(axes, x, table, "profit", 1, level)
    if not result.from_holdout and (best := result.policies["profit"].iloc[:-2].max()) > 0:
        axes.axhline(best, color=MUTED, linestyle="--", linewidth=1.2, label="Best blanket")
    axes.axhline(0, color=MUTED, linewidth=0.8)
    axes.set_xlim(0, x.iloc[-1] or 1)
    axes.xaxis.set_major_locator(MaxNLocator(round(0.8 * width), steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        units = Units.of(10 * axis.get_view_interval(), currency=result.currency)
        axis.set_major_formatter(FuncFormatter(lambda value, _, units=units: literal(units.number(value))))
    if free:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes)
    return figure


_CHARTS = {
    "uplift": partial(
        _curve, name="uplift", title="Uplift curve: the gain from treating the top of the ranking"
    ),
    "qini": partial(_curve, name="qini", title="Qini curve"),
    "response": partial(
        _curve, name="response", title="Expected response, from treating nobody to everybody"
    ),
    "deciles": _deciles,
    "segments": _segments,
    "profit": _profit,
}


def plot_evaluation(result: Any, kind: str, width: float = WIDE) -> Picture:
    if kind not in _CHARTS:
        raise InputError(f"There is no picture {kind!r}. {suggestion(kind, _CHARTS)}")
    return _CHARTS[kind](result, width)  # type: ignore[operator, no-any-return]
