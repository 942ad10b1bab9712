"""A smooth term as SQL. Spark and PostgreSQL compile each expression, so there the centres are data."""

from collections.abc import Sequence

import numpy as np

from spark_uplift.models.smooths import SmoothTerm
from spark_uplift.models.sql.cases import _total
from spark_uplift.models.sql.dialects import Dialect


def _bump(indexes: Sequence[str], weight: str, *centre: str) -> str:
    squares = " + ".join(
        f"POWER({index} - {middle}, 2)" for index, middle in zip(indexes, centre, strict=True)
    )
    return f"{weight} / POWER(1 + {squares}, 4)"


def radial_sql(dialect: Dialect, smooth: SmoothTerm, *indexes: str) -> str:
    units = [
        list(map(dialect.number, unit)) for unit in np.column_stack([smooth.weights, smooth.centres]).tolist()
    ]
    rows, width = [", ".join(unit) for unit in units], len(indexes) + 1
    if dialect.name == "spark":
        bump = _bump([f"point[{k}]" for k in range(len(indexes))], *(f"unit[{k}]" for k in range(width)))
        added = f"aggregate(array(array({'), array('.join(rows)})), 0e0, (total, unit) -> total + {bump})"
        return f"transform(array(array({', '.join(indexes)})), point -> {added})[0]"
    if dialect.name == "postgres":
        names = [f"_uplift_unit{k}" for k in range(width)]
        source = f"(VALUES ({'), ('.join(rows)})) AS units ({', '.join(names)})"
        return f"(SELECT sum({_bump(indexes, *names)}) FROM {source})"
    return _total([_bump(indexes, *unit) for unit in units])
