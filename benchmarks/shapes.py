"""Simulated experiments of several shapes, kept as Parquet. They need no Spark.

    python benchmarks/shapes.py dense sparse:1000000 ... [--data FOLDER]

Every table has `id`, features whose names start with `x`, `treatment` (0 is the control) and `outcome`.
`fresh` rows also have `true_uplift`, the effect of arm 1.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from spark_uplift import datasets

ROWS = 14_000_000
FILE_ROWS = 1_000_000


class Shape(NamedTuple):
    n_numbers: int
    n_strings: int = 0  # Of 4 to 10,000 levels.
    n_arms: int = 2  # With more than two, the outcome is revenue that is mostly zero. Otherwise it is binary.
    n_rows: int = ROWS


SHAPES = {
    "dense": Shape(12),
    "sparse": Shape(12),  # `criteo_like`: most columns have one dominant value.
    "strings": Shape(2, 12),
    "wide": Shape(500, n_rows=250_000),
    "mixed": Shape(6, 3, n_arms=3),
    "numeric": Shape(9, n_arms=3),  # As `mixed`, with numbers in place of the strings.
    "arms": Shape(8, n_arms=10),
}


def _criteo(n_rows, seed):
    frame = datasets.local("criteo_like", n_rows, seed=seed)
    columns = {f"x{i}": frame[f"f{i}"] for i in range(12)}
    return columns | {"treatment": frame.treatment, "outcome": frame.visit, "true_uplift": frame.true_uplift}


def _simulated(shape, n_rows, seed):
    random = np.random.default_rng(seed)
    columns = {f"x{i}": random.exponential(30, n_rows).round(2) for i in range(shape.n_numbers)}
    for i in range(shape.n_strings):
        n_levels = round(4 * 2500 ** (i / (shape.n_strings - 1)))
        level = (random.random(n_rows) ** 3 * n_levels).astype(np.int32)
        columns[f"xs{i}"] = pa.array([f"level {k}" for k in range(n_levels)]).take(level)
        if i == 0:
            segment = level == 0
    if not shape.n_strings:
        segment = columns["x2"] > 20
    arm = random.integers(shape.n_arms, size=n_rows, dtype=np.int32)
    slope = columns["x1"] / (shape.n_arms * 1000)
    chance = 0.05 + columns["x0"] / 1000 + (arm > 0) * (0.05 * segment + slope * arm)
    outcome, uplift = (random.random(n_rows) < chance).astype(float), 0.05 * segment + slope
    if shape.n_arms > 2:
        outcome *= np.exp(random.uniform(2, 4, n_rows))
        uplift *= (np.exp(4) - np.exp(2)) / 2
    return columns | {"treatment": arm, "outcome": outcome, "true_uplift": uplift}


def _rows(name, first_id, n_rows, seed):
    columns = _criteo(n_rows, seed) if name == "sparse" else _simulated(SHAPES[name], n_rows, seed)
    return pa.table({"id": np.arange(first_id, first_id + n_rows)} | columns)


def fresh(name, n_rows):
    """Rows that are in no stored table."""
    return _rows(name, 0, n_rows, seed=0)


def stored(folder, name, n_rows=None):
    """The path of a folder of at least two Parquet files, which is generated on first use."""
    n_rows = n_rows or SHAPES[name].n_rows
    path = Path(folder, f"{name}_{n_rows}")
    if not (path / "_SUCCESS").exists():
        path.mkdir(parents=True, exist_ok=True)
        size = min(FILE_ROWS, -(-n_rows // 2))
        for part, first in enumerate(range(0, n_rows, size)):
            rows = _rows(name, first, min(size, n_rows - first), seed=part + 1)
            pq.write_table(rows.drop_columns("true_uplift"), path / f"part-{part:05}.parquet")
        (path / "_SUCCESS").touch()
    return path


def features_in(path):
    return [name for name in ds.dataset(path).schema.names if name.startswith("x")]


def parsed(text):
    """The shape and rows in `dense` or `dense:1000000`."""
    name, _, n_rows = text.partition(":")
    return name, int(n_rows or SHAPES[name].n_rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "tables", nargs="+", type=parsed, help=f"each as shape[:rows], of {', '.join(SHAPES)}"
    )
    parser.add_argument("--data", type=Path, default=Path("data"), help="where generated tables are kept")
    arguments = parser.parse_args()
    for table in arguments.tables:
        print(stored(arguments.data, *table))
