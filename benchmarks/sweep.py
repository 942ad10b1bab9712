"""Time every public function and command on the tables of `shapes.py`, and print the times.

    python benchmarks/sweep.py [engines] [functions] [in_process] [commands] [--tables wide:1000000 ...]

`functions` run in one warm Spark session with their defaults, and `in_process` are the same calls on the path of the
same files. Each of the `commands` is a new process. `engines` puts the three side by side for one table.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pyarrow.dataset as ds
import pyarrow.parquet as pq
import shapes
from harness import Table, session, timed

import spark_uplift as su

TABLES = [
    *(f"{shape}:{n}" for n in (10_000, 1_000_000) for shape in ("strings", "arms")),
    "wide:10000",
    "mixed:14000000",
]
ENGINES_TABLE = "mixed:1000000"
WARM_UP_TABLE = "strings:2000"
FEW_ROWS = 10_000


def consume(df):
    """A local result is whole already."""
    if hasattr(df, "write"):
        df.write.format("noop").mode("overwrite").save()


def functions(path, folder, spark=None):
    df, features = spark.read.parquet(str(path)) if spark else path, shapes.features_in(path)
    roles = {"treatment_col": "treatment", "outcome_col": "outcome", "control": 0}
    few = ds.dataset(path).head(FEW_ROWS).to_pandas()
    yield "`train_test_split`", lambda: consume(su.train_test_split(df, 0.3, "id")[1])
    yield "`check_experiment`", lambda: su.check_experiment(df, feature_cols=features, **roles)
    yield "`rank_features`", lambda: su.rank_features(df, features, **roles)
    for name in ("Tree", "Forest", "Boosting"):
        estimator = getattr(su, f"Uplift{name}")(feature_cols=features, id_col="id", **roles)
        model = yield f"{name}: `fit`", partial(estimator.fit, df)
        yield f"{name}: `transform`", lambda model=model: consume(model.transform(df))
        yield f"{name}: `predict`, 10,000 rows", partial(model.predict, few)
        yield f"{name}: `explain`, 1,000 rows", partial(model.explain, few[:1000])
        saved = str(folder / name)
        yield f"{name}: `save` and `load`", lambda m=model, saved=saved: (m.save(saved), m.load(saved))
        if name == "Tree":
            yield (
                "Tree: `to_sql`, `plot`, `segments`",
                lambda m=model: (m.to_sql("t"), m.plot(), m.segments()),
            )
    scored = str(folder / "scored.parquet")
    if spark:
        model.transform(df).write.parquet(scored)
        scored = spark.read.parquet(scored)
    else:
        pq.write_table(model.transform(df), scored)
    result = yield "`evaluate`", lambda: su.evaluate(scored, **roles)
    yield "`to_html`", result.to_html
    yield "`allocate`", lambda: consume(su.allocate(scored, cost=0.01, budget=20, id_col="id"))


def commands(path, folder):
    features = ["--feature-cols", ",".join(shapes.features_in(path))]
    rows, model = ["--input", path], ["--model", folder / "model"]
    roles = ["--treatment-col", "treatment", "--outcome-col", "outcome", "--control", "0"]
    for words in (
        ["generate", "nie_wager", "--n", path.name.rpartition("_")[2], "--output", folder / "generated"],
        ["split", *rows, "--output", folder / "train", "--test-output", folder / "test"],
        ["check", *rows, *roles, *features],
        ["rank-features", *rows, *roles, *features],
        ["train", *rows, *roles, *features, "--estimator", "tree", "--output", folder / "model"],
        ["show", *model],
        ["export-sql", *model, "--table", "t"],
        ["score", *rows, *model, "--output", folder / "scores"],
        ["evaluate", *rows, *model, "--output", folder / "report.html"],
        ["allocate", *rows, *model, "--cost", "0.01", "--budget", "20", "--output", folder / "audience"],
    ):
        line = [sys.executable, "-m", "spark_uplift", *map(str, words)]
        yield f"`{words[0]}`", partial(subprocess.run, line, check=True, capture_output=True)


COMMAND_OF = {
    "`train_test_split`": "`split`",
    "`check_experiment`": "`check`",
    "`rank_features`": "`rank-features`",
    "Tree: `fit`": "`train`",
    "Tree: `transform`": "`score`",
    "Forest: `fit`": None,
    "Forest: `transform`": None,
    "Boosting: `fit`": None,
    "Boosting: `transform`": None,
    "`evaluate`": "`evaluate`",
    "`allocate`": "`allocate`",
}


def times(suite, table):
    """Runs each step that the suite yields, and sends it the result."""
    path = shapes.stored(arguments.data, *shapes.parsed(table))
    print(suite, table, flush=True)
    seconds, result = {}, None
    with tempfile.TemporaryDirectory() as folder:
        steps = SUITES[suite](path, Path(folder))
        while True:
            try:
                name, step = steps.send(result)
            except StopIteration:
                return seconds
            result, seconds[name] = timed(step)
            print(f"  {name} {seconds[name]:.2f}", flush=True)


def warm_times(suite, tables):
    if suite != "commands":
        times(suite, WARM_UP_TABLE)
    return [times(suite, table) for table in tables]


def heading(table):
    return "{}, {:,}".format(*shapes.parsed(table))


def sweep(suite, tables):
    columns = warm_times(suite, tables)
    results = Table(suite, "Seconds", *map(heading, tables))
    for name in columns[0]:
        results.add(name, *(f"{column[name]:.1f}" for column in columns))


def engines(table):
    (in_spark,), (in_process,), (by_command,) = (warm_times(suite, [table]) for suite in SUITES)
    results = Table(
        "engines", f"Seconds for {heading(table)}", "Spark", "In-process", "Command, from a cold start"
    )
    for name, command in COMMAND_OF.items():
        cold = f"{by_command[command]:.1f}" if command else ""
        results.add(name, f"{in_spark[name]:.1f}", f"{in_process[name]:.1f}", cold)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["engines"])
    parser.add_argument("--tables", nargs="+", help="each as shape:rows; `engines` takes the first")
    parser.add_argument("--data", type=Path, default=Path("data"), help="where generated tables are kept")
    arguments = parser.parse_args()
    spark = session("2g")
    SUITES = {"functions": partial(functions, spark=spark), "in_process": functions, "commands": commands}
    for suite in arguments.suites:
        if suite == "engines":
            engines((arguments.tables or [ENGINES_TABLE])[0])
        else:
            sweep(suite, arguments.tables or TABLES)
