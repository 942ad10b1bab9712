"""An evaluation's findings in words, and its tables as text cells, for the terminal and the report alike.

`result` is an evaluation.results.Evaluation and `check` an ExperimentCheck. That package imports this one.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

TOP = 30  # The percent of rows that the verdict quotes. Fixed, since the best-looking one would flatter.
_MOST_FEATURES = 8
_METRIC_NAMES = {
    "qini": "Qini coefficient",
    "auuc": "Uplift area (AUUC)",
    "autoc": "RATE (AUTOC)",
    "criteo_auuc": "Criteo's AUUC",
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    n_labels: int = 1  # Leading columns of words; the rest hold numbers.


@dataclass(frozen=True)
class Units:
    """Writes a set of related numbers with the digits that the largest deserves."""

    size: float
    percent: bool = False

    @classmethod
    def of(cls, values: Iterable[float], percent: bool = False) -> "Units":
        return cls(max((abs(value) for value in values if math.isfinite(value)), default=0) or 1, percent)

    def number(self, value: float, sign: str = "") -> str:
        scale = 100 if self.percent else 1
        decimals = max(0, 2 - math.floor(math.log10(self.size * scale)))
        if decimals > 8 or self.size > 1e15:
            return f"{value * scale:{sign}.2e}"
        return f"{value * scale:{sign}z,.{decimals}f}".replace("-", "\N{MINUS SIGN}")

    def level(self, value: float) -> str:
        return self.number(value) + "%" * self.percent

    def change(self, value: float) -> str:
        return self.number(value, "+") + " points" * self.percent

    def span(self, value: float, lower: float, upper: float) -> str:
        if math.isnan(value):
            return "too few rows"
        if math.isnan(lower):
            return f"{self.number(value, '+')} (too few ids)"
        return f"{self.number(value, '+')} ({self.number(lower, '+')} to {self.number(upper, '+')})"


def _spans(table: Any, name: str, percent: bool) -> list[str]:
    columns = table[[name, f"{name}_lower", f"{name}_upper"]].to_numpy()
    units = Units.of(columns.ravel(), percent)
    return [units.span(*row) for row in columns]


def effect_unit(check: Any) -> str:
    return f"{check.outcome}, percentage points" if check.binary else f"{check.outcome} per row"


def _heading(words: str, check: Any) -> str:
    return f"{words}{', points' * check.binary} ({check.level * 100:g}% interval)"


def _picks_treatments_well(result: Any) -> bool:
    """Whether giving each row the model's treatment clearly beats every single treatment for all."""
    singly = result.experiment.arms["effect_upper"].iloc[1:]
    return len(singly) > 1 and bool(result.curve["uplift_lower"].iloc[-1] > singly.max())


def standing(result: Any) -> str:
    """`doubt`, `found` or `nothing`."""
    found = result.beats_random or _picks_treatments_well(result)
    if result.doubt or (result.on_training_rows and found):
        return "doubt"
    return "found" if found else "nothing"


def verdict(result: Any) -> str:
    if result.doubt:
        return f"No verdict can be given: {result.doubt}"
    if standing(result) == "doubt":
        return "The model looks good on its own training rows, which proves nothing about new ones."
    if result.beats_random:
        top, everyone = result.curve["effect"].iloc[[TOP, 100]]
        units = Units.of([top, everyone], result.experiment.binary)
        return (
            f"The model beats random targeting: treating its top {TOP}% changes their "
            f"{result.experiment.outcome} by {units.change(top)}, against {units.change(everyone)} for rows "
            "picked at random."
        )
    if standing(result) == "found":
        return (
            "The model's choice of treatment for each row beats any one treatment for all, though its order "
            "of the rows does not beat random targeting."
        )
    if len(result.deciles) == 1 and result.qini_interval == (0, 0):
        return (
            "Nothing was found: the model gives every row the same score, so it cannot beat random targeting."
        )
    if result.qini_interval[1] < 0:
        return "Nothing was found to act on: the model ranks the rows worse than random targeting does."
    return "Nothing was found: there is no evidence that the model beats random targeting."


def average_effects(check: Any) -> str:
    treatments = check.arms.iloc[1:]
    units = Units.of(treatments["effect"], check.binary)
    clear = treatments[treatments["finding"] != "unclear"]
    if clear.empty:
        return f"No treatment has a clear average effect on {check.outcome}."
    parts = [f"{units.change(effect)} under “{arm}”" for arm, effect in clear["effect"].items()]
    more = ", among others" if len(parts) > 4 else ""
    return f"On average, {check.outcome} changes by {' and '.join(parts[:4])}{more}."


def profit_sentence(result: Any) -> str | None:
    if "profit" not in result.policies:
        return None
    model = result.policies.loc["model"]
    if model["treated"] == 0:
        return "The model expects no treatment to pay for itself, so it treats nobody."
    profit, n_rows = model[["profit", "profit_lower", "profit_upper"]], result.experiment.arms["rows"].sum()
    return (
        f"Following the model treats {model['treated']:.0%} of these {n_rows:,} rows, and changes profit by "
        f"{Units.of(profit).span(*profit)} against treating nobody."
    )


def comparison_sentence(result: Any) -> str | None:
    if result.comparison is None:
        return None
    qini = result.comparison.loc["qini"]
    outcome = (
        "better than" if qini["lower"] > 0 else "worse than" if qini["upper"] < 0 else "no differently from"
    )
    hedge = ", as far as these rows can tell" if outcome.startswith("no") else ""
    return f"“{result.score}” ranks the rows {outcome} “{result.rival}”{hedge}."


def harm_sentence(result: Any) -> str:
    harmed = result.segments[result.segments["finding"] == "harmed"]
    if harmed.empty:
        return "No segment is clearly harmed."
    return f"Treatment clearly harms {harmed['share'].sum():.0%} of the rows: {'; '.join(harmed['rule'])}."


def balance_sentence(check: Any) -> str:
    if check.balance is None:
        return "The features' balance was not checked, because no feature columns were named."
    uneven, n_features = (~check.balance["balanced"]).sum(), len(check.balance)
    if not uneven:
        return f"The arms are alike in every feature ({n_features:,} checked), as under random assignment."
    return f"The arms differ in {uneven:,} of {n_features:,} features, by more than chance explains."


def ids_sentence(check: Any) -> str | None:
    if check.ids is None:
        return None
    if not check.ids.repeated:
        return "No id is repeated."
    return f"{check.ids.repeated:,} of {check.ids.distinct:,} ids repeat; the intervals allow for that."


def arms_table(check: Any) -> Table:
    arms, units = check.arms, Units.of(check.arms["mean"], check.binary)
    header = ["Arm", "Rows", "Share", "Events" if check.binary else "Not zero", f"Mean {check.outcome}"]
    effects = ["control", *_spans(arms.iloc[1:], "effect", check.binary)]
    rows = [
        [arm.Index, f"{arm.rows:,}", f"{arm.share:.1%}", f"{arm.events:,}", units.level(arm.mean), effect]
        for arm, effect in zip(arms.itertuples(), effects, strict=True)
    ]
    return Table([*header, _heading("Effect", check)], rows)


def balance_table(check: Any) -> Table | None:
    if check.balance is None:
        return None
    rows = [
        [row.Index, f"{row.difference:.3f}", f"{row.p_value:.2g}", "alike" if row.balanced else "differs"]
        for row in check.balance.head(_MOST_FEATURES).itertuples()
    ]
    return Table(["Least balanced features", "Standardised difference", "p-value", "Arms"], rows)


def metrics_table(result: Any) -> Table:
    header, rows = ["Metric", f"{result.score} ({result.experiment.level * 100:g}% interval)"], []
    for name, label in _METRIC_NAMES.items():
        estimate = result.metrics.loc[name]
        units = Units.of([*estimate, *([] if result.comparison is None else result.comparison.loc[name])])
        rows.append([label, units.span(*estimate)])
        if result.comparison is not None:
            compared = result.comparison.loc[name]
            rows[-1] += [units.number(compared["rival"], "+"), units.span(*compared.iloc[2:])]
    return Table(header + ([] if result.comparison is None else [result.rival, "Difference"]), rows)


def policies_table(result: Any) -> Table:
    table, check = result.policies, result.experiment
    treatments = check.arms.index[1:]
    everybody = (
        [f"Give everybody “{arm}”" for arm in treatments] if len(treatments) > 1 else ["Treat everybody"]
    )
    at_random = "Treat as many at random" + ", each with the model's treatment" * (len(treatments) > 1)
    columns = {
        "Policy": ["Treat nobody", *everybody, "Follow the model", at_random],
        "Treated": [f"{share:.0%}" for share in table["treated"]],
        f"Mean {check.outcome}": list(
            map(Units.of(table["response"], check.binary).level, table["response"])
        ),
        _heading("Gain", check): ["", *_spans(table.iloc[1:], "gain", check.binary)],
    }
    if "profit" in table:
        columns["Profit"] = ["", *_spans(table.iloc[1:], "profit", False)]
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def segments_table(result: Any) -> Table | None:
    table, check = result.segments, result.experiment
    if table is None:
        return None
    columns = {
        "Segment": table["rule"],
        **({"Best treatment": table["treatment"]} if len(check.arms) > 2 else {}),
        "Share": [f"{share:.0%}" for share in table["share"]],
        _heading("Observed effect", check): _spans(table, "observed", check.binary),
        "Finding": table["finding"] if standing(result) != "doubt" else ["unclear"] * len(table),
    }
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], len(columns) - 3)


def _text(parts: Iterable[str | Table | None]) -> str:
    def lines(table: Table) -> str:
        rows = [table.header, *table.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        justify = [str.ljust if i < table.n_labels else str.rjust for i in range(len(widths))]
        return "\n".join(
            "  ".join(
                pad(cell, width) for pad, cell, width in zip(justify, row, widths, strict=True)
            ).rstrip()
            for row in rows
        )

    text = "\n\n".join(lines(part) if isinstance(part, Table) else part for part in parts if part)
    return text.translate({0x2212: "-", 0x201C: '"', 0x201D: '"'})


def experiment_text(check: Any) -> str:
    sentences = [average_effects(check), balance_sentence(check), ids_sentence(check), *check.notes]
    return _text([arms_table(check), balance_table(check), "\n".join(filter(None, sentences))])


def evaluation_text(result: Any) -> str:
    sentences = [verdict(result), *supporting_sentences(result)]
    tables = [metrics_table(result), policies_table(result), segments_table(result)]
    return _text(["\n".join(sentences), *tables, "\n".join(result.notes)])


def supporting_sentences(result: Any) -> list[str]:
    """What follows the verdict. Where it is withheld, so are these."""
    if standing(result) == "doubt":
        return []
    sentences = [average_effects(result.experiment), profit_sentence(result), comparison_sentence(result)]
    if result.true_error:
        sentences.append(
            f"Against the true effects, the root mean squared error is {result.true_error['rmse']:.3g}."
        )
    return [sentence for sentence in sentences if sentence]
