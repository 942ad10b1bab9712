"""A formula's arithmetic as SQL. A term that is used more than once becomes a column of its own."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from spark_uplift.models.formula import (
    Column,
    Formula,
    Term,
    argmax,
    choose,
    clipped,
    greatest,
    least,
    ordered,
    total,
)
from spark_uplift.models.smooths import SmoothTerm, radial
from spark_uplift.models.sql.dialects import Dialect
from spark_uplift.models.sql.smooths import radial_sql

Stage = dict[str, str]  # Expressions by the name of their column.


def _extreme(function: str, *values: str) -> str:
    return f"{function}({', '.join(values)})" if len(values) > 1 else values[0]


def _case(subject: str, keys: Sequence[Any], values: Sequence[Any]) -> str:
    branches = "".join(f"WHEN {key} THEN {value} " for key, value in zip(keys, values[:-1], strict=False))
    return f"CASE {subject} {branches}ELSE {values[-1]} END" if branches else str(values[0])


_SPELLINGS: dict[Any, Callable[..., str]] = {
    np.add: "({} + {})".format,
    np.subtract: "({} - {})".format,
    np.multiply: "({} * {})".format,
    np.divide: "({} / {})".format,
    np.negative: "(-{})".format,
    np.exp: "EXP({})".format,
    np.sqrt: "SQRT({})".format,
    total: lambda *values: f"({' + '.join(values)})",
    greatest: partial(_extreme, "GREATEST"),
    least: partial(_extreme, "LEAST"),
    clipped: "LEAST(GREATEST({}, {}), {})".format,
    argmax: lambda *values: _case(_extreme("GREATEST", *values), values, range(len(values))),
    choose: lambda position, *values: _case(position, range(len(values)), values),
}


def _column(dialect: Dialect, column: Column, values: list[str]) -> str:
    if column.keys:
        return dialect.mapping(list(zip(map(dialect.text, column.keys), values, strict=True)))
    if column.labels:
        return _case(values[0], range(len(column.labels)), list(map(dialect.text, column.labels)))
    return f"CAST({values[0]} AS INTEGER)" if column.integer else values[0]


def scoring_stages(dialect: Dialect, formula: Formula, sums: dict[Term, str]) -> list[Stage]:
    """From a stage that has the columns named in `sums` to the scored columns."""
    terms, spellings = ordered(formula.results, sums), _SPELLINGS | {radial: partial(radial_sql, dialect)}
    uses = Counter([*formula.results, *(earlier for term in terms for earlier in term.inputs)])
    # For each term: how a later one spells it, and which columns that reads.
    texts, reads = dict(sums), {term: {name} for term, name in sums.items()}
    # For each column: the first stage that can have it, its expression there, and what that reads.
    made: dict[str, tuple[int, str, set[str]]] = {name: (0, name, set()) for name in sums.values()}
    for term in terms:
        values: list[Any] = [
            value if isinstance(value, str | SmoothTerm) else dialect.number(value)
            for value in term.given(texts)
        ]
        text, read = spellings[term.function](*values), set().union(*map(reads.__getitem__, term.inputs))
        if uses[term] > 1 and text not in made:
            name = f"_uplift_term{len(made)}"
            made[name] = 1 + max(made[column][0] for column in read), text, read
            text, read = name, {name}
        texts[term], reads[term] = text, read

    stages = [{n: _column(dialect, c, [texts[t] for t in c.terms]) for n, c in formula.columns.items()}]
    needed = set().union(*map(reads.__getitem__, formula.results))
    # Backwards, so that a stage hands on only what the later ones read.
    for number in range(max(made[name][0] for name in needed), 0, -1):
        new = {name for name in needed if made[name][0] == number}
        stages.insert(0, {name: made[name][1] if name in new else name for name in made if name in needed})
        needed = (needed - new).union(*(made[name][2] for name in new))
    return stages
