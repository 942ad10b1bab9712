import os
import re

import numpy as np
import pytest

from spark_uplift.bins.intake import Intake
from spark_uplift.experiment.sample import Sample
from spark_uplift.experiment.scan import scan
from spark_uplift.settings import Roles
from spark_uplift.tables.expressions import Flag
from spark_uplift.tables.frames import as_table


def on_grids(table, features):
    """An intake that learned from some of the rows, all the rows, and the reads that it would use."""
    facts = scan(table, Roles(feature_cols=features, id_col="id", control=0))
    rows, ones = table.collect(facts.reads), np.ones(min(facts.n_rows, 1500), int)
    intake, _ = Intake.learn(facts, Sample(rows[:1500], ones, ones), 255, 0)
    grids = {f"c{position}": grid for position, (grid, _) in intake.grids.items()}
    return intake, rows, facts.reads | grids | {"outcome": Flag(facts.reads["outcome"])}


def test_rows_rounded_to_a_grid_fall_in_the_bins_of_the_real_ones(spark):
    uniform = "pmod(xxhash64(id, {}), 100000) / 1e5"
    odd = "NULL, double('nan'), double('inf'), double('-inf')"
    columns = {
        "cents": f"round({uniform.format(1)} * 30 - 10, 2)",
        "holes": f"array({odd}, {uniform.format(2)})[int(least(id % 20, 4))]",
        "large": f"round({uniform.format(3)} * 1e9, -5)",
        "whole": f"if(id % 9 = 0, NULL, bigint({uniform.format(4)} * 5000) - 77)",
        "flag": "id % 3 = 0",
    }
    df = spark.range(0, 20_000, 1, 1).selectExpr(
        "id",
        "id % 2 AS treatment",
        "id % 5 = 0 AS outcome",
        *(f"{sql} AS {name}" for name, sql in columns.items()),
    )
    intake, rows, reads = on_grids(as_table(df), list(columns))
    assert len(intake.grids) == len(columns)
    for table in map(as_table, (df, df.toPandas().astype({"whole": "Int64"}))):
        codes = table.collect(reads)
        block = intake.block(None, dict(zip(codes.column_names, codes.columns, strict=True)))
        assert np.array_equal(block.bins, intake.binner.bin(rows.columns[: len(columns)]))
        assert np.array_equal(block.outcome, rows["outcome"]) and np.array_equal(block.arm, rows["arm"])


@pytest.mark.skipif(
    "SPARK_UPLIFT_TEST_CONNECT" in os.environ, reason="the plan does not depend on the client"
)
@pytest.mark.parametrize(("n_features", "n_arms"), [(12, 2), (12, 25), (20, 2), (40, 3)])
def test_the_generated_java_stays_small_enough_to_be_compiled(spark, tmp_path, capsys, n_features, n_arms):
    features = [f"x{i}" for i in range(n_features)]
    values = [f"pmod(xxhash64(id, {i}), 100) / 1e1 AS {name}" for i, name in enumerate(features)]
    path = str(tmp_path / "rows")
    spark.range(500).selectExpr(
        "id", f"id % {n_arms} AS treatment", "id % 7 = 0 AS outcome", *values
    ).write.parquet(path)
    table = as_table(spark.read.parquet(path))
    table._sent(on_grids(table, features)[2])[1].explain("codegen")
    assert max(map(int, re.findall(r"maxMethodCodeSize:(\d+)", capsys.readouterr().out))) < 8000
