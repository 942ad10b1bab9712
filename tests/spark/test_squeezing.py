import os
import re

import numpy as np
import pytest

from spark_uplift.bins.intake import Intake
from spark_uplift.settings import TreeSettings
from spark_uplift.spark.loading import scan
from spark_uplift.spark.sampling import sample_rows
from spark_uplift.spark.squeezing import Squeezer
from spark_uplift.tables.spark.messages import collected


def squeezed(df, features):
    settings = TreeSettings(feature_cols=features, id_col="id", control=0)
    scanned = scan(df, settings)
    rows = df.select(*(values.alias(name) for name, values in scanned.plain.items()))
    table = sample_rows(rows, scanned.facts.n_rows, len(features)).table
    intake, _ = Intake.learn(scanned.facts, scanned.columns, table.slice(0, 1500), settings, False)
    return intake, table, *Squeezer.of(rows, intake, table.slice(0, 1500))


def test_squeezed_rows_fall_in_the_bins_of_the_real_ones(spark):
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
    intake, table, squeezer, sent = squeezed(df, list(columns))
    assert squeezer.kept == ["id"]
    (restored,) = collected(sent, lambda batches: [squeezer.restore(list(batches))])
    assert np.array_equal(
        intake.block(restored).content_hashes(),
        next(intake.blocks(table.combine_chunks().to_batches())).content_hashes(),
    )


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
    *_, sent = squeezed(spark.read.parquet(path), features)
    sent.explain("codegen")
    assert max(map(int, re.findall(r"maxMethodCodeSize:(\d+)", capsys.readouterr().out))) < 8000
