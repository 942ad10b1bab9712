"""The time of `allocate`, in CPU seconds, beside what it is measured against.

python benchmarks/allocating.py local [ROWS]   The command on Parquet, and pyarrow reading and writing its rows.
python benchmarks/allocating.py spark [ROWS]   The commands `allocate` and `score` in one warm session.
"""

import contextlib
import io
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spark_uplift import UpliftBoosting
from spark_uplift.cli.main import main

PRICES = "--value 1 --cost mail=0.2,call=0.6,visit=1"


def experiment(n_rows):
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=(12, n_rows)), rng.integers(4, size=n_rows)
    outcome = x[0] + arm * (0.3 + 0.2 * x[arm, np.arange(n_rows)]) + rng.normal(size=n_rows)
    columns = {f"x{i}": values if i < 4 else values.round(1) for i, values in enumerate(x)}
    treatment = pa.array(["none", "mail", "call", "visit"]).take(arm)
    return pa.table({"id": np.arange(n_rows), **columns, "treatment": treatment, "outcome": outcome})


def cpu_seconds():
    """Of this process and all its descendants, which are Spark's JVM and workers. Linux only."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            stats[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
    family = [os.getpid()]
    for pid in family:
        family += [child for child, stat in stats.items() if int(stat[1]) == pid]
    return sum(int(ticks) for pid in family for ticks in stats[pid][11:15]) / os.sysconf("SC_CLK_TCK")


def timed(name, work):
    cpu, wall = cpu_seconds(), time.perf_counter()
    work()
    print(f"{name:50} {cpu_seconds() - cpu:6.2f} CPU s {time.perf_counter() - wall:6.2f} s", flush=True)


def run(words):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main([*words.split(), "--overwrite"]) == 0


def compare(engine, n_rows):
    rows = experiment(n_rows)
    pq.write_table(rows, "rows.parquet", row_group_size=250_000)
    pq.write_table(rows[:20_000], "few.parquet")
    model = UpliftBoosting(feature_cols=rows.column_names[1:13], control="none").fit(rows[:20_000])
    model.local.save("model")
    if engine == "spark":
        from pyspark.sql import SparkSession

        SparkSession.builder.master("local[2]").config("spark.driver.memory", "3g").getOrCreate()
    for name, n in (("few", 20_000), ("rows", n_rows)):  # The first round compiles and warms up.
        print(f"{n:,} rows")
        scoring, limit = f"--model model --input {name}.parquet", f"{PRICES} --id-col id --budget {n / 10}"
        commands = {
            "score": f"score {scoring} --output scores",
            "score --no-drift": f"score {scoring} --no-drift --output scores",
            "allocate --model": f"allocate {scoring} {limit} --output audience",
            "allocate on scores": f"allocate --input scores {limit} --output audience",
        }
        for label, words in commands.items():
            timed(label, lambda words=words: run(f"{words} --engine {engine}"))
        if engine == "local":
            timed(
                "pyarrow reads and writes the audience",
                lambda: pq.write_table(pq.read_table("audience"), "copy"),
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        compare(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 2_000_000)
