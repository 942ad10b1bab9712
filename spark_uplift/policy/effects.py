"""Reading what a model predicted for each treatment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from spark_uplift.errors import InputError
from spark_uplift.experiment.arms import arm_name
from spark_uplift.models.net_gains import by_treatment
from spark_uplift.settings import MAX_ARMS, checked_setting
from spark_uplift.tables.expressions import Entry, Expression, Plain, Position
from spark_uplift.tables.rules import Rule, Within, bounded, values_in
from spark_uplift.tables.table import NUMERIC_KINDS, Batch, Table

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
    "lower_is_better",
    "best_net_gain",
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
    return {
        name: "measure"
        for name in values
        if isinstance(name, str) and not name.casefold().endswith("arm_uplift")
    }


def model_facts(table: Table, score_col: ScoreColumns) -> dict[str, Any]:
    """What `transform` recorded about the model behind this score. Empty for any other column."""
    if not column_names([score_col]):
        raise InputError("score_col must name a column.")
    return table.field(score_col).facts if isinstance(score_col, str) else {}


def is_map(table: Table, name: str) -> bool:
    """A map that was saved in a CSV file or a database comes back as text. With no rows, pandas has no type for it."""
    return table.has(name) and table.field(name).kind in ("map", "string", "null")


def _prefixes(table: Table) -> list[str]:
    """Of the models that scored this table, casefolded. The empty one is always there, and last."""
    marks = ("best_arm", "arm_uplift", "lower_is_better")
    names = [name.casefold() for name in table.names]
    found = {name.removesuffix(mark) for name in names for mark in marks if name.endswith(mark)}
    return sorted(found | {""}, key=len, reverse=True)


def model_output(table: Table) -> set[str]:
    """The casefolded names that any model's scores may have in this table."""
    return {prefix + name for prefix in _prefixes(table) for name in MODEL_OUTPUT}


def prefix_of(table: Table, score_col: ScoreColumns) -> str:
    """Of the model whose column this is. Empty for any other column."""
    name, own = str(score_col).casefold(), (*MODEL_OUTPUT, "action")
    return next((p for p in _prefixes(table) if name.startswith(p) and name[len(p) :] in own), "")


def uses_arm_uplift(table: Table, score_col: ScoreColumns) -> bool:
    prefix = prefix_of(table, score_col)
    is_own = str(score_col).casefold() in (f"{prefix}uplift", f"{prefix}arm_uplift")
    return is_own and is_map(table, f"{prefix}arm_uplift")


def _advises_falls(table: Table, prefix: str) -> bool:
    """Whether `best_arm` and `uplift` are surely those of a model for which lower is better."""
    best, uplift = f"{prefix}best_arm", f"{prefix}uplift"
    if not (table.has(best) and table.has(uplift)):
        return False
    treatments = map_keys(table, f"{prefix}arm_uplift") or ["1", "true"]
    groups = table.totals(Plain(table.field(best).name), {uplift: table.number(uplift)}, MAX_ARMS)
    advised = [
        own.totals[uplift] for arm, own in groups.items() if arm is not None and arm_name(arm) in treatments
    ]
    return bool(advised) and all(totals.highest < 0 for totals in advised)


def direction(table: Table, score_col: ScoreColumns, given: bool | None = None) -> bool:
    """`higher_is_better`: as given, or else as the scores tell it. Where they leave doubt, it must be given."""
    prefix, facts = prefix_of(table, score_col), model_facts(table, score_col)
    is_own, marked = str(score_col).casefold() in model_output(table), table.has(f"{prefix}lower_is_better")
    if given is not None:
        if checked_setting("higher_is_better", given) and is_own and marked:
            raise InputError(
                f"higher_is_better is true, but {score_col!r} is from a model for which lower is better. Leave "
                f"higher_is_better out, or drop the column '{prefix}lower_is_better'."
            )
        return given
    if facts or (marked and (is_own or str(score_col).casefold() == f"{prefix}action")):
        return facts.get("higher_is_better", not marked)
    if marked or (is_own and _advises_falls(table, prefix)):
        raise InputError(
            f"These rows were scored by a model for which lower is better, and {score_col!r} does not say which "
            "way it runs. Set higher_is_better to false if a negative score is good, and else to true."
        )
    return True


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


def position_among(table: Table, name: str, labels: Sequence[str]) -> Position | None:
    """Reads which of these a column's value is, as `arm_name` spells it. None if the column cannot hold them."""
    found = table.field(name)
    plain: Any = {"string": str, "integer": int, "boolean": ["false", "true"].index}.get(found.kind, float)
    try:
        return (
            Position(found.name, tuple(map(plain, labels)))
            if found.kind in (*NUMERIC_KINDS, "string")
            else None
        )
    except ValueError:
        return None


def among_tried(values: np.ndarray, tried: np.ndarray) -> np.ndarray:
    """[treatment, row], with minus infinity for a treatment that the row had no chance of, unless that is all."""
    return np.where(tried | ~tried.any(axis=0), values, -np.inf)


def _is_best(sign: int, n_treatments: int, uplift: np.ndarray, *entries: np.ndarray) -> np.ndarray:
    benefits, tried = sign * np.array(entries[:n_treatments]), np.array(entries[n_treatments:]) > 0
    best = (among_tried(benefits, tried) if len(tried) else benefits).max(axis=0)
    return np.isclose(sign * uplift, best, rtol=_AGREEMENT, atol=0)


@dataclass(frozen=True)
class Effects:
    """A read for each treatment, or just one where the score does not tell the treatments apart."""

    reads: list[Expression]
    rules: list[Rule]
    tried_reads: list[Expression] = field(default_factory=list)  # One for each treatment, or none.
    sign: int = 1  # -1 where lower is better.

    @classmethod
    def of_columns(cls, table: Table, names: Sequence[str]) -> Self:
        return cls(
            list(map(table.number, names)), [rule for name in names for rule in bounded(table, name, LARGEST)]
        )

    @classmethod
    def of(
        cls, table: Table, score_col: ScoreColumns, treatments: Sequence[str], higher_is_better: bool = True
    ) -> Self:
        sign, prefix = 1 if higher_is_better else -1, prefix_of(table, score_col)
        effects = replace(cls._of(table, score_col, treatments, prefix, sign), sign=sign)
        if not is_map(table, f"{prefix}arm_tried") or len(effects.reads) < len(treatments):
            return effects
        tried = entry_rules(table, f"{prefix}arm_tried", treatments)
        return replace(effects, rules=effects.rules + tried, tried_reads=[rule.reads[0] for rule in tried])

    @classmethod
    def _of(
        cls, table: Table, score_col: ScoreColumns, treatments: Sequence[str], prefix: str, sign: int
    ) -> Self:
        if not isinstance(score_col, str):
            return cls.of_columns(table, by_treatment("score_col", score_col, treatments))
        if not uses_arm_uplift(table, score_col):
            return cls.of_columns(table, [score_col])
        arm_uplift, arm_tried = f"{prefix}arm_uplift", f"{prefix}arm_tried"
        entries = entry_rules(table, arm_uplift, treatments)
        by_arm = [rule.reads[0] for rule in entries]
        if score_col.casefold() == arm_uplift:
            return cls(by_arm, entries)
        score = cls.of_columns(table, [score_col])
        # `uplift` may be the effect of an arm that these rows never had.
        known = model_facts(table, score_col).get("arms", [])[1:] or map_keys(table, arm_uplift)
        if len(known) <= 1 and len(treatments) == 1:
            return score
        maps = [arm_uplift, *[arm_tried] * is_map(table, arm_tried)]
        everyone = [rule for name in maps for rule in entry_rules(table, name, known or treatments)]
        agreement = Rule(
            (*score.reads, *(rule.reads[0] for rule in everyone)),
            partial(_is_best, sign, len(known or treatments)),
            f"Column {score_col!r} is not the {'greatest' if sign > 0 else 'least'} effect in {arm_uplift!r}",
            f"One of them was changed after scoring. To use the map, set score_col to {arm_uplift!r}. To use "
            f"effects of your own, give score_col a column for each treatment, or drop {arm_uplift!r}.",
        )
        return cls(by_arm, [*score.rules, *entries, *everyone, agreement])

    def __call__(self, batch: Batch) -> np.ndarray:
        """[treatment, row]: the benefits, which are the effects turned so that higher is better."""
        return self.sign * np.stack([values_in(batch, read) for read in self.reads])

    def tried(self, batch: Batch) -> np.ndarray:
        """[treatment, row] or [treatment, 1]: whether the row had a chance of it in the experiment."""
        flags = [values_in(batch, read) > 0 for read in self.tried_reads]
        return np.stack(flags) if flags else np.ones((len(self.reads), 1), bool)
