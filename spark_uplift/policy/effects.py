"""Reading what a model predicted for each treatment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from spark_uplift.errors import InputError, listing, suggestion
from spark_uplift.experiment.arms import arm_name
from spark_uplift.tables.expressions import Entry, Expression
from spark_uplift.tables.rules import Rule, Within, bounded, values_in
from spark_uplift.tables.table import Batch, Table

ScoreColumns = str | Mapping[Any, str]  # One column, or one for each treatment.
MODEL_OUTPUT = (
    "uplift",
    "best_arm",
    "arm_uplift",
    "arm_outcome",
    "leaf",
    "uplift_lower",
    "uplift_upper",
    "arm_tried",
)
LARGEST = 1e100
_AGREEMENT = 1e-6  # Allows for a column that was stored in single precision.


def column_names(given: Sequence[ScoreColumns | None]) -> list[str]:
    """The columns that these arguments name. Anything but a name, a dict of names or None is refused."""
    names = [name for one in given for name in (one.values() if isinstance(one, Mapping) else [one])]
    for name in names:
        if not isinstance(name, str | None):
            raise InputError(f"Give a column by its name, not as {name!r}.")
    return [name for name in names if name]


def measure_roles(*given: Any) -> dict[str, str]:
    """For reading a file: the columns that these scores and prices name hold numbers."""
    values = [value for one in given for value in (one.values() if isinstance(one, Mapping) else [one])]
    return {name: "measure" for name in values if isinstance(name, str) and name.casefold() != "arm_uplift"}


def model_facts(table: Table, score_col: ScoreColumns) -> dict[str, Any]:
    """What `transform` recorded about the model behind this score. Empty for any other column."""
    if not column_names([score_col]):
        raise InputError("score_col must name a column.")
    return table.field(score_col).facts if isinstance(score_col, str) else {}


def is_map(table: Table, name: str) -> bool:
    """A map that was saved in a CSV file or a database comes back as text. With no rows, pandas has no type for it."""
    return table.has(name) and table.field(name).kind in ("map", "string", "null")


def uses_arm_uplift(table: Table, score_col: ScoreColumns) -> bool:
    return str(score_col).casefold() in ("uplift", "arm_uplift") and is_map(table, "arm_uplift")


def map_keys(table: Table, name: str) -> list[str]:
    return table.map_keys(table.field(name).name) if is_map(table, name) else []


def entry_rules(table: Table, name: str, arms: Sequence[str]) -> list[Rule]:
    mend = "Score with a model that was trained on this arm, or leave the arm out."
    return [
        Rule(
            (Entry(table.field(name).name, arm),),
            Within(-LARGEST, LARGEST),
            f"Column {name!r} has no finite value for the arm {arm!r}",
            mend,
        )
        for arm in arms
    ]


def by_treatment(name: str, given: Mapping[Any, Any], treatments: Sequence[str]) -> list[Any]:
    named = {arm_name(arm): value for arm, value in given.items()}
    for arm in named.keys() - set(treatments):
        raise InputError(f"{name} names {arm!r}, which is not a treatment. {suggestion(arm, treatments)}")
    if missing := [arm for arm in treatments if arm not in named]:
        raise InputError(f"{name} lacks {listing(missing)}. Give an entry for every treatment.")
    return [named[arm] for arm in treatments]


def among_tried(values: np.ndarray, tried: np.ndarray) -> np.ndarray:
    """[treatment, row], with minus infinity for a treatment that the row had no chance of, unless that is all."""
    return np.where(tried | ~tried.any(axis=0), values, -np.inf)


def _is_greatest(n_treatments: int, uplift: np.ndarray, *entries: np.ndarray) -> np.ndarray:
    effects, tried = np.array(entries[:n_treatments]), np.array(entries[n_treatments:]) > 0
    return np.isclose(
        uplift, (among_tried(effects, tried) if len(tried) else effects).max(axis=0), rtol=_AGREEMENT, atol=0
    )


@dataclass(frozen=True)
class Effects:
    """A read for each treatment, or just one where the score does not tell the treatments apart."""

    reads: list[Expression]
    rules: list[Rule]
    tried_reads: list[Expression] = field(default_factory=list)  # One for each treatment, or none.

    @classmethod
    def of_columns(cls, table: Table, names: Sequence[str]) -> Self:
        return cls(
            list(map(table.number, names)), [rule for name in names for rule in bounded(table, name, LARGEST)]
        )

    @classmethod
    def of(cls, table: Table, score_col: ScoreColumns, treatments: Sequence[str]) -> Self:
        effects = cls._of(table, score_col, treatments)
        if not is_map(table, "arm_tried") or len(effects.reads) < len(treatments):
            return effects
        tried = entry_rules(table, "arm_tried", treatments)
        return replace(effects, rules=effects.rules + tried, tried_reads=[rule.reads[0] for rule in tried])

    @classmethod
    def _of(cls, table: Table, score_col: ScoreColumns, treatments: Sequence[str]) -> Self:
        if not isinstance(score_col, str):
            return cls.of_columns(table, by_treatment("score_col", score_col, treatments))
        if not uses_arm_uplift(table, score_col):
            return cls.of_columns(table, [score_col])
        entries = entry_rules(table, "arm_uplift", treatments)
        by_arm = [rule.reads[0] for rule in entries]
        if score_col.casefold() == "arm_uplift":
            return cls(by_arm, entries)
        score = cls.of_columns(table, [score_col])
        # `uplift` may be the effect of an arm that these rows never had.
        known = model_facts(table, score_col).get("arms", [])[1:] or map_keys(table, "arm_uplift")
        if len(known) <= 1 and len(treatments) == 1:
            return score
        maps = ["arm_uplift", *["arm_tried"] * is_map(table, "arm_tried")]
        everyone = [rule for name in maps for rule in entry_rules(table, name, known or treatments)]
        agreement = Rule(
            (*score.reads, *(rule.reads[0] for rule in everyone)),
            partial(_is_greatest, len(known or treatments)),
            f"Column {score_col!r} is not the greatest effect in 'arm_uplift'",
            "One of them was changed after scoring. To use the map, set score_col to 'arm_uplift'. To use effects "
            "of your own, give score_col a column for each treatment, or drop 'arm_uplift'.",
        )
        return cls(by_arm, [*score.rules, *entries, *everyone, agreement])

    def __call__(self, batch: Batch) -> np.ndarray:
        """[treatment, row]"""
        return np.stack([values_in(batch, read) for read in self.reads])

    def tried(self, batch: Batch) -> np.ndarray:
        """[treatment, row] or [treatment, 1]: whether the row had a chance of it in the experiment."""
        flags = [values_in(batch, read) > 0 for read in self.tried_reads]
        return np.stack(flags) if flags else np.ones((len(self.reads), 1), bool)
