import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import functions as F

from spark_uplift import InputError, train_test_split


def counts(df, *names):
    return {tuple(row[:-1]): row[-1] for row in df.groupBy(*names).count().collect()}


def test_copies_of_a_row_are_split_independently_whatever_the_partitions(spark):
    rows = spark.range(12_000).select(
        (F.col("id") % 3).alias("x"),
        (F.col("id") % 2).alias("in_test"),
        F.create_map(F.lit("k"), F.lit(1.0)).alias("a.map"),
    )
    train, test = train_test_split(rows, 0.25)
    assert test.schema == rows.schema
    in_train, in_test = counts(train, "x", "in_test"), counts(test, "x", "in_test")
    assert len(in_test) == 6
    assert all(430 < n < 570 and in_train[cell] + n == 2000 for cell, n in in_test.items())
    assert counts(train_test_split(rows.repartition(3), 0.25)[1], "x", "in_test") == in_test


def test_rows_that_spark_hashes_alike_keep_their_sides_in_any_order(spark):
    rows = [(x, pair) for x in range(40) for pair in ([1, None], [None, 1])]

    def held_out(rows):
        test = train_test_split(spark.createDataFrame(rows, "x int, pair array<int>"), 0.5)[1]
        return sorted(map(str, test.collect()))

    assert held_out(rows) == held_out(rows[::-1])


def test_an_id_stays_on_one_side_that_only_the_seed_changes(spark):
    rows = spark.range(3000).select((F.col("id") % 1000).alias("person"))
    held_out = counts(train_test_split(rows, 0.3, "person")[1], "person")
    assert set(held_out.values()) == {3} and 250 < len(held_out) < 350
    fewer = counts(train_test_split(rows.filter("person < 500"), 0.3, "person")[1], "person")
    assert set(fewer) == {key for key in held_out if key[0] < 500}
    assert counts(train_test_split(rows, 0.3, "person", seed=1)[1], "person") != held_out


def test_bad_input_is_named(spark):
    rows = spark.range(10).selectExpr("nullif(id, 3) AS person")
    with pytest.raises(InputError, match="between 0 and 1"):
        train_test_split(rows, 30)
    with pytest.raises(InputError, match="'person' is null in 1 of 10 rows"):
        train_test_split(rows, 0.3, "person")


@pytest.mark.parametrize(
    ("id_col", "seed", "held_out"),
    [
        ("number", 0, [0, 3, 5, 38]),
        ("number", 7, [3, 6, 7, 8, 12, 18, 19, 20, 23, 25, 29, 36, 37, 38]),
        ("text", 0, [3, 8, 9, 14, 17, 19, 20, 22, 23, 25, 26, 27, 29, 32, 34, 36, 39]),
        (None, 7, [5, 8, 12, 13, 18, 20, 27, 34, 37]),
    ],
)
def test_the_rows_held_out_are_those_that_the_first_release_held_out_in_spark(id_col, seed, held_out):
    number = np.arange(40)
    rows = pd.DataFrame({"number": number, "text": [f"customer-{i}" for i in number], "x": number % 4 * 1.5})
    assert train_test_split(rows, 0.3, id_col, seed)[1].number.tolist() == held_out


@given(st.integers(1, 3000), st.floats(0.05, 0.95), st.integers(0, 99), st.sampled_from([None, "id"]))
def test_each_stratum_gives_its_share_to_within_one(n_rows, share, seed, id_col):
    ids = np.random.default_rng(seed).integers(n_rows, size=n_rows)
    frame = pd.DataFrame(
        {"id": ids, "arm": np.where(ids % 7, "a", None), "won": np.where(ids % 5, np.nan, ids % 3)}
    )
    train, test = train_test_split(frame, share, id_col, seed, stratify_cols=["arm", "won"])
    assert pd.concat([train, test]).sort_index().equals(frame)
    frame["held_out"] = frame.index.isin(test.index)
    units = frame.drop_duplicates() if id_col else frame
    assert id_col is None or units.id.is_unique
    counts = units.fillna({"arm": "", "won": -1}).groupby(["arm", "won"]).held_out.agg(["sum", "size"])
    assert (abs(counts["sum"] - share * counts["size"]) < 1).all()


def test_an_id_cannot_be_in_two_strata():
    with pytest.raises(InputError, match="rows of an id differ in stratify_cols"):
        train_test_split(
            pd.DataFrame({"id": [1, 1, 2], "won": [0, 1, 1]}), id_col="id", stratify_cols=["won"]
        )
