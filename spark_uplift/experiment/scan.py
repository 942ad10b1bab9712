"""Checking an experiment's columns in one narrow pass, before any long work."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.experiment.arms import arm_name, order_arms
from spark_uplift.settings import MAX_ARMS, MAX_FEATURES, Roles
from spark_uplift.tables.expressions import Expression, Length, Plain, Position
from spark_uplift.tables.rules import Rule, Within, bounded, enforce, present, reads_of, row_rule
from spark_uplift.tables.table import NUMERIC_KINDS, SCALAR_KINDS, Batch, Field, Group, Table, Totals

ID_GROUPS = 512  # Ids are hashed into this many groups, whose spread gives a variance.
_LARGEST = 1e30  # Baselines are kept in single precision.


class FeatureColumn(NamedTuple):
    name: str
    kind: str
    categorical: bool
    width: int  # The number of features in an array.


@dataclass(frozen=True)
class Experiment:
    """What the scan found. Arm 0 is the control."""

    columns: tuple[FeatureColumn, ...]
    # The features as c0, c1 and so on; `arm`, an index; `outcome`; and any of `weight`, `propensity` and `id`.
    reads: dict[str, Expression]
    arms: tuple[str, ...]
    rows: tuple[int, ...]
    mean_outcomes: tuple[float, ...]
    binary: bool
    lowest: float
    highest: float
    largest_weight: float | None = None
    least_propensity: float | None = None
    # Whether the given propensities of the arms present add up to one. If so and there are two arms,
    # a row's propensity also gives the other arm's.
    propensities_complete: bool = False
    n_adjusting: int = 0  # The last columns are adjust_cols, and no model may use them.

    @property
    def n_rows(self) -> int:
        return sum(self.rows)

    @property
    def adjusting(self) -> list[str]:
        return [column.name for column in self.columns[len(self.columns) - self.n_adjusting :]]

    @property
    def n_features(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def shares(self) -> np.ndarray:
        return np.array(self.rows) / self.n_rows


def feature_field(table: Table, name: str) -> Field:
    field = table.field(name)
    if field.kind not in (*SCALAR_KINDS, "array", "null"):
        raise InputError(
            f"Column {name!r} holds {field.type_name}, which cannot be a feature. Give it one type, or select its "
            "parts as numbers, strings, booleans, dates, timestamps or arrays of numbers."
        )
    return field


def _rules(table: Table, roles: Roles, treatment: Field) -> list[Rule]:
    if treatment.kind not in (*NUMERIC_KINDS, "string", "null"):
        raise InputError(f"Column {treatment.name!r} must hold arms as strings, integers or booleans.")
    rules = [present(table, treatment.name)]
    if treatment.kind == "number":
        number, condition = table.number(treatment.name), "{0} IS NOT NULL AND NOT isnan({0})"
        rules = [row_rule(table, number, Within(-np.inf, np.inf), "null or NaN", condition)]
    rules += bounded(table, roles.outcome_col, _LARGEST)
    if roles.weight_col:
        rules += bounded(table, roles.weight_col, _LARGEST, signed=False)
    if roles.propensity_col:
        chance, condition = table.number(roles.propensity_col), "double({0}) > 0 AND double({0}) < 1"
        rules.append(row_rule(table, chance, Within(1e-300, 1 - 2**-53), "null or outside (0, 1)", condition))
    return rules + ([present(table, roles.id_col)] if roles.id_col else [])


def _width(name: str, lengths: Totals) -> int:
    if not lengths.lowest == lengths.highest > 0:
        found = f"from {lengths.lowest:.0f} to {lengths.highest:.0f}" if lengths.n_values else "no"
        raise InputError(
            f"Column {name!r} has {found} values in a row. Give every row the same number, at least 1."
        )
    return int(lengths.lowest)


def _inverse_sums(n_arms: int, batch: Batch) -> np.ndarray:
    """[group of ids, arm]: the sums of the weight, of the weight over the propensity, and of its square."""
    values = {name: array.to_numpy(zero_copy_only=False) for name, array in batch.items()}
    if values["arm"].min() < 0:
        raise InputError(SOURCE_CHANGED)
    cell = values.get("id", 0) % ID_GROUPS * n_arms + values["arm"]
    weight = values.get("weight", np.ones(len(cell)))
    terms = weight, (inverse := weight / values["propensity"]), inverse**2
    return np.stack([np.bincount(cell, term, ID_GROUPS * n_arms) for term in terms]).reshape(3, -1, n_arms)


def _checked_propensities(
    table: Table, reads: dict[str, Expression], arms: Sequence[str], column: str
) -> bool:
    """Weighted by 1 / propensity, each arm stands for the whole table. Returns whether they do; if arms were
    filtered out, they all stand for the same multiple of it."""
    sums = table.reduce(reads, partial(_inverse_sums, len(arms)), operator.add)
    if sums is None:
        raise InputError(SOURCE_CHANGED)
    weight, inverse, squares = sums[0].sum(axis=1, keepdims=True), sums[1], sums[2].sum(axis=0)
    sizes = inverse.sum(axis=0) / weight.sum()
    if "id" in reads:  # The rows of a unit share their arm, so chance is in the units.
        squares = np.maximum(squares, ((inverse - sizes * weight) ** 2).sum(axis=0))

    def are_near(size: float, slack: float) -> bool:
        return bool((np.abs(sizes - size) <= slack * size + 4 * np.sqrt(squares) / weight.sum()).all())

    if not are_near(sizes.mean(), 0.05):
        found = ", ".join(f"{arm!r} {size:.2f}" for arm, size in zip(arms, sizes, strict=True))
        raise InputError(
            f"Column {column!r} cannot be the probability of the arm that each row received: weighted by its "
            f"inverse, the arms should each be 1.00 times the table, but are {found}. If it is the probability "
            "of treatment, use 1 minus it in control rows. If an arm was downsampled, set weight_col."
        )
    return are_near(1.0, 0.1)


def _require_few(n_features: int) -> None:
    if n_features > MAX_FEATURES:
        raise InputError(
            f"feature_cols makes more than the limit of {MAX_FEATURES:,} features. Choose fewer."
        )


def scan(table: Table, roles: Roles) -> Experiment:
    """Refuse what cannot be used, naming the column and the mend."""
    _require_few(len(roles.feature_cols or ()))
    fields = [feature_field(table, name) for name in roles.feature_cols or ()]
    adjusting = {(field := feature_field(table, name)).name: field for name in roles.adjust_cols or ()}
    for field in adjusting.values():
        if field.kind == "array":
            raise InputError(
                f"Column {field.name!r} holds arrays, which cannot be in adjust_cols. Select its parts."
            )
    fields += adjusting.values()
    treatment = table.field(roles.treatment_col)
    rules = _rules(table, roles, treatment)
    names = {"outcome": roles.outcome_col, "weight": roles.weight_col, "propensity": roles.propensity_col}
    reads: dict[str, Expression] = {role: table.number(name) for role, name in names.items() if name}
    reads |= {"id": table.id_hash(roles.id_col)} if roles.id_col else {}
    lengths = {repr(Length(field.name)): Length(field.name) for field in fields if field.kind == "array"}

    found = table.totals(Plain(treatment.name), reads_of(rules) | lengths, MAX_ARMS + 2)
    if len(found) <= MAX_ARMS + 1:
        enforce(table, rules, list(found.values()))
    present_values = (
        bool(value) if treatment.kind == "boolean" else value for value in found.keys() - {None}
    )
    values = order_arms(present_values, roles.control, roles.treatment_col)
    arms, groups = tuple(map(arm_name, values)), [found[value] for value in values]
    reads["arm"] = Position(treatment.name, tuple(value * 1 for value in values))  # Booleans become integers.

    def total(read: Expression, among: Sequence[Group] = groups) -> Totals:
        return reduce(Totals.plus, (group.totals[repr(read)] for group in among))

    categorical = {name.casefold() for name in roles.categorical_cols or ()}
    columns = tuple(
        FeatureColumn(
            name,
            "number" if kind == "null" else kind,
            kind == "string" or name.casefold() in categorical,
            _width(name, total(Length(name))) if kind == "array" else 1,
        )
        for name, kind, *_ in fields
    )
    _require_few(sum(column.width for column in columns))
    for arm, group in zip(arms, groups, strict=True):
        if roles.weight_col and total(reads["weight"], [group]).highest == 0:
            raise InputError(f"Column {roles.weight_col!r} is 0 throughout arm {arm!r}. Mend the weights.")
    outcomes, chance = total(reads["outcome"]), roles.propensity_col
    return Experiment(
        columns=columns,
        reads={f"c{i}": Plain(field.name) for i, field in enumerate(fields)} | reads,
        arms=arms,
        rows=tuple(group.n_rows for group in groups),
        mean_outcomes=tuple(total(reads["outcome"], [group]).total / group.n_rows for group in groups),
        binary=outcomes.n_flags == outcomes.n_values,
        lowest=outcomes.lowest,
        highest=outcomes.highest,
        largest_weight=total(reads["weight"]).highest if roles.weight_col else None,
        least_propensity=total(reads["propensity"]).lowest if chance else None,
        propensities_complete=bool(chance and _checked_propensities(table, reads, arms, chance)),
        n_adjusting=len(adjusting),
    )
