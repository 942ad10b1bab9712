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
    currency: str = ""  # A sign goes before the digits, and a code after them.

    @classmethod
    def of(cls, values: Iterable[float], percent: bool = False, currency: str = "") -> "Units":
        size = max((abs(value) for value in values if math.isfinite(value)), default=0)
        return cls(size or 1, percent, currency)

    def number(self, value: float, sign: str = "", bare: bool = False) -> str:
        scale = 100 if self.percent else 1
        decimals = max(0, 2 - math.floor(math.log10(self.size * scale)))
        decimals = 2 if self.currency and decimals == 1 else decimals
        style = f"{sign}.2e" if decimals > 8 or self.size > 1e15 else f"{sign}z,.{decimals}f"
        digits = (text := format(value * scale, style)).lstrip("+-")
        amount = f"{digits} {self.currency}" if self.currency.isalpha() else self.currency + digits
        return text.removesuffix(digits).replace("-", "\N{MINUS SIGN}") + (digits if bare else amount)

    def level(self, value: float) -> str:
        return self.number(value) + "%" * self.percent

    def change(self, value: float) -> str:
        return self.number(value, "+") + " points" * self.percent

    def span(self, value: float, lower: float, upper: float) -> str:
        if math.isnan(value):
            return "too few rows"
        if math.isnan(lower):
            return f"{self.number(value, '+')} (too few ids)"
        ends = f"{self.number(lower, '+', bare=True)} to {self.number(upper, '+', bare=True)}"
        return f"{self.number(value, '+')} ({ends})"


def _spans(table: Any, name: str, percent: bool, currency: str = "") -> list[str]:
    columns = table[[name, f"{name}_lower", f"{name}_upper"]].to_numpy()
    units = Units.of(columns.ravel(), percent, currency)
    return [units.span(*row) for row in columns]


def label(check: Any, name: str) -> str:
    """The user's words for a column, an arm or "rows"."""
    return check.labels.get(name, name)


def percent(share: float) -> str:
    """Never 0% or 100% for some of the rows."""
    return (
        f"{share:.0%}" if not 0.49 < abs(share - 0.5) < 0.5 - 1e-9 else f"{min(max(share, 0.001), 0.999):.1%}"
    )


def effect_unit(check: Any) -> str:
    return label(check, check.outcome) + (", percentage points" if check.binary else " per row")


def _heading(words: str, check: Any) -> str:
    return f"{words}{', points' * check.binary} ({check.level * 100:g}% interval)"


def is_withheld(result: Any) -> bool:
    return bool(result.doubt or result.on_training_rows)


def ranking_sentence(result: Any) -> str | None:
    check = result.experiment
    if is_withheld(result) or result.calibration is None:
        return None
    if result.beats_random:
        top, everyone = result.curve["effect"].iloc[[TOP, 100]]
        units = Units.of([top, everyone], check.binary)
        return (
            f"The model beats random targeting: treating its top {TOP}% changes their "
            f"{label(check, check.outcome)} by {units.change(top)}, against {units.change(everyone)} for "
            f"{label(check, 'rows')} picked at random."
        )
    if len(result.deciles) == 1 and result.qini_interval == (0, 0):
        return "The model gives every row the same score, so it cannot beat random targeting."
    if result.qini_interval[1] < 0:
        return "The model ranks the rows worse than random targeting does."
    return "The model's order of the rows is not clearly better than a random one."


def calibration_sentence(result: Any) -> str | None:
    if result.calibration is None or math.isnan((slope := result.calibration.loc["slope"])["lower"]):
        return None
    if slope["lower"] <= 0:
        finding = "These rows do not show that larger predictions mean larger effects"
    elif slope["upper"] < 1 or slope["lower"] > 1:
        finding = (
            f"The predicted effects vary {'more' if slope['upper'] < 1 else 'less'} than the observed ones"
        )
    else:
        finding = "The predicted effects vary about as much as the observed ones"
    offset = result.calibration.loc["offset"]
    return (
        f"{finding}: observed on predicted has the slope {Units.of(slope).span(*slope)} and the offset"
        f"{', in points,' * result.experiment.binary} {Units.of(offset, result.experiment.binary).span(*offset)}, "
        "where 1 and 0 are ideal."
    )


def average_effects(check: Any) -> str:
    treatments = check.arms.iloc[1:]
    units = Units.of(treatments["effect"], check.binary)
    clear = treatments[treatments["finding"] != "unclear"]
    if clear.empty:
        return f"No treatment has a clear average effect on {label(check, check.outcome)}."
    parts = [f"{units.change(effect)} under “{label(check, arm)}”" for arm, effect in clear["effect"].items()]
    more = ", among others" if len(parts) > 4 else ""
    return f"On average, {label(check, check.outcome)} changes by {' and '.join(parts[:4])}{more}."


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
    table, rows = result.segments, label(result.experiment, "rows")
    harmed = table[table["finding"] == "harmed"]
    if harmed.empty:
        return "No segment is clearly harmed."
    return f"Treatment clearly harms {harmed['share'].sum():.0%} of the {rows}: {'; '.join(harmed['rule'])}."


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
    header = [
        "Arm",
        "Rows",
        "Share",
        "Events" if check.binary else "Not zero",
        f"Mean {label(check, check.outcome)}",
    ]
    effects = ["control", *_spans(arms.iloc[1:], "effect", check.binary)]
    rows = [
        [
            label(check, arm.Index),
            f"{arm.rows:,}",
            f"{arm.share:.1%}",
            f"{arm.events:,}",
            units.level(arm.mean),
            effect,
        ]
        for arm, effect in zip(arms.itertuples(), effects, strict=True)
    ]
    return Table([*header, _heading("Effect", check)], rows)


def balance_table(check: Any) -> Table | None:
    if check.balance is None:
        return None
    rows = [
        [
            label(check, row.Index),
            f"{row.difference:.3f}",
            f"{row.p_value:.2g}",
            "alike" if row.balanced else "differs",
        ]
        for row in check.balance.head(_MOST_FEATURES).itertuples()
    ]
    return Table(["Least balanced features", "Standardised difference", "p-value", "Arms"], rows)


def metrics_table(result: Any) -> Table:
    header, rows = ["Metric", f"{result.score} ({result.experiment.level * 100:g}% interval)"], []
    for name, words in _METRIC_NAMES.items():
        estimate = result.metrics.loc[name]
        units = Units.of([*estimate, *([] if result.comparison is None else result.comparison.loc[name])])
        rows.append([words, units.span(*estimate)])
        if result.comparison is not None:
            compared = result.comparison.loc[name]
            rows[-1] += [units.number(compared["rival"], "+"), units.span(*compared.iloc[2:])]
    if result.comparison is not None:
        name = "profit" if "profit" in result.comparison.index else "gain"
        compared, currency = result.comparison.loc[name], result.currency * (name == "profit")
        units = Units.of(compared, currency=currency)
        ends = [units.number(value, "+") for value in compared.iloc[:2]]
        rows.append([f"{name.title()} from following it", *ends, units.span(*compared.iloc[2:])])
    return Table(header + ([] if result.comparison is None else [result.rival, "Difference"]), rows)


def policies_table(result: Any) -> Table:
    table, check = result.policies, result.experiment
    treatments = check.arms.index[1:]
    everybody = (
        [f"Give everybody “{label(check, arm)}”" for arm in treatments]
        if len(treatments) > 1
        else ["Treat everybody"]
    )
    follow = f"Follow “{result.action_col}”" if result.action_col else "Follow the model"
    if result.from_holdout:
        everybody, follow = (
            [f"The campaign's “{label(check, arm)}”" for arm in treatments],
            "The whole campaign",
        )
    at_random = "Treat as many at random" + ", with the same mix" * (len(treatments) > 1)
    columns = {
        "Policy": [
            "Treat nobody",
            *everybody,
            follow,
            at_random,
        ],
        "Treated": list(map(percent, table["treated"])),
        f"Mean {label(check, check.outcome)}": list(
            map(Units.of(table["response"], check.binary).level, table["response"])
        ),
        _heading("Gain" if check.higher_is_better else "Reduction", check): [
            "",
            *_spans(table.iloc[1:], "gain", check.binary),
        ],
    }
    if "profit" in table:
        columns["Profit"] = ["", *_spans(table.iloc[1:], "profit", False, result.currency)]
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Table(list(columns), rows[:-1] if result.from_holdout else rows)


def segments_table(result: Any) -> Table | None:
    table, check = result.segments, result.experiment
    if table is None:
        return None
    priced, control = "net_gain" in table, check.arms.index[0]
    named = [f"“{label(check, arm)}”" if len(check.arms) > 2 else "Treatment" for arm in table["treatment"]]
    columns = {
        "Segment": table["rule"],
        "Most get": [
            "No treatment" if arm == control else name
            for arm, name in zip(table["treatment"], named, strict=True)
        ],
        **(
            {"Measured for": [f"“{label(check, arm)}”" for arm in table["offer"]]}
            if len(check.arms) > 2
            else {}
        ),
        "Share": list(map(percent, table["share"])),
        _heading("Effect", check): _spans(table, "observed", check.binary),
        **({"Net gain per row": _spans(table, "net_gain", False, result.currency)} if priced else {}),
        "Finding": ["unclear"] * len(table)
        if is_withheld(result)
        else table["net_finding" if priced else "finding"],
    }
    if table["offer"].equals(table["treatment"]):
        columns.pop("Measured for", None)
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Table(list(columns), rows, list(columns).index("Share"))


def as_text(parts: Iterable[str | Table | None]) -> str:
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
    return as_text([arms_table(check), balance_table(check), "\n".join(filter(None, sentences))])


def supporting_sentences(result: Any) -> list[str]:
    """What the analyst wants beside the advice. Where that is withheld, so are these."""
    if is_withheld(result):
        return []
    sentences = [ranking_sentence(result), comparison_sentence(result), calibration_sentence(result)]
    if result.true_error:
        sentences.append(
            f"Against the true effects, the root mean squared error is {result.true_error['rmse']:.3g}."
        )
    return [sentence for sentence in sentences if sentence]
