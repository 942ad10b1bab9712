"""Fitting on Spark: the same model however the rows arrive, and nothing left behind."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars
import pytest
from pyspark.ml import Estimator
from pyspark.sql import functions as F

from spark_uplift import InputError, UpliftBoosting, UpliftForest, UpliftTree, datasets, load
from spark_uplift.experiment import sample
from spark_uplift.models.archive import to_bytes
from spark_uplift.tables.spark import cluster
from spark_uplift.tables.spark.messages import spread_keys
from spark_uplift.trees import grower as growing

FEATURES = ["x1", "x2", "x3", "word"]


@pytest.fixture(scope="module")
def rows(spark):
    """Confounded, with a string, nulls, and few enough digits that some rows repeat."""
    frame = datasets.local("nie_wager", 6000, setup="D").round({f"x{i}": 1 for i in range(1, 7)})
    frame["word"] = np.array(["a", "b", "c", None], object)[(frame.x4 * 10).astype(int) % 4]
    frame["outcome"] = frame.outcome.round()
    return frame.assign(x3=frame.x3.where(frame.x5 < 1))


def frame_of(spark, rows, partitions, seed=0):
    return spark.createDataFrame(rows.sample(frac=1, random_state=seed)).repartition(partitions)


def fitted(estimator, df, **options):
    return to_bytes(estimator(**{"feature_cols": FEATURES, **options}).fit(df).local)


@pytest.fixture
def by_level(monkeypatch):
    """Trees grow a level to a pass, as they do on a table too large for one task."""
    monkeypatch.setattr(cluster, "_WHOLE_BYTES", 0)


@pytest.fixture
def caches(monkeypatch):
    """The frames that fits have cached."""
    made, cache = [], cluster.cache

    def recording(*arguments):
        made.append(cache(*arguments))
        return made[-1]

    monkeypatch.setattr(cluster, "cache", recording)
    return made


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (UpliftTree, {"max_depth": 3}),
        (UpliftTree, {"max_depth": 2, "id_col": "id", "propensity_col": "propensity"}),
        (UpliftForest, {"num_trees": 6}),
        (UpliftBoosting, {"num_trees": 8, "id_col": "id"}),
    ],
)
def test_order_partitions_execution_and_engine_change_no_bit(spark, rows, estimator, options, monkeypatch):
    if "propensity_col" in options:
        monkeypatch.setattr(cluster, "_WHOLE_BYTES", 0)
    on_driver = fitted(estimator, frame_of(spark, rows, 1), execution="driver", **options)
    assert fitted(estimator, rows, **options) == on_driver
    assert fitted(estimator, frame_of(spark, rows, 7, seed=1), execution="cluster", **options) == on_driver


@pytest.mark.parametrize("id_col", ["id", None])
def test_one_file_gives_one_model_through_spark_its_path_pandas_and_polars(spark, rows, tmp_path, id_col):
    rows.to_parquet(path := str(tmp_path / "rows.parquet"))
    tables = spark.read.parquet(path), path, rows, polars.read_parquet(path)
    for estimator in (UpliftForest, UpliftBoosting):
        assert issubclass(estimator, Estimator)
        assert len({fitted(estimator, table, num_trees=4, id_col=id_col) for table in tables}) == 1


def test_merging_on_executors_and_gathering_change_no_bit(spark, rows, monkeypatch, by_level):
    df, options = frame_of(spark, rows, 3), {"num_trees": 4, "max_depth": 12, "adjust": False}
    on_driver = fitted(UpliftForest, df, execution="driver", **options)
    monkeypatch.setattr(cluster, "_DRIVER_MERGE_BYTES", 0)
    monkeypatch.setattr(growing, "_SMALL_NODE_ROWS", 500)
    monkeypatch.setattr("spark_uplift.trees.subtrees._JOB_BYTES", 40_000)
    assert fitted(UpliftForest, df, execution="cluster", **options) == on_driver


@pytest.mark.parametrize("id_col", ["id", None])
def test_a_sampled_table_gives_one_model(spark, rows, monkeypatch, id_col):
    monkeypatch.setattr(sample, "_ROWS", 1000)
    monkeypatch.setattr(sample, "_FEWEST_ROWS", 1000)
    options = {"max_depth": 2, "adjust": False, "prune": False, "honest": False, "id_col": id_col}
    model = UpliftTree(feature_cols=FEATURES, execution="cluster", **options).fit(frame_of(spark, rows, 5))
    assert fitted(UpliftTree, frame_of(spark, rows, 1, seed=2), execution="driver", **options) == to_bytes(
        model.local
    )
    assert fitted(UpliftTree, rows, **options) == to_bytes(model.local)
    # Training saw the rounded values and scoring sees the real ones: every row must land in the same leaf.
    scored = rows.join(model.predict(rows))
    means = scored.groupby(["leaf", "treatment"]).outcome.mean().unstack()
    assert model.segments().rows.tolist() == scored.groupby("leaf").size().tolist()
    assert model.segments().uplift.tolist() == pytest.approx((means[1] - means[0]).tolist(), abs=1e-9)


def test_a_large_table_of_few_distinct_rows_keeps_its_levels(spark, monkeypatch):
    monkeypatch.setattr(sample, "_ROWS", 500)
    monkeypatch.setattr(sample, "_FEWEST_ROWS", 500)
    df = spark.range(24_000).selectExpr(
        "string(id % 3) AS kind", "id % 2 AS treatment", "int(id % 6 = 1 OR id % 5 = 0) AS outcome"
    )
    model = UpliftTree(feature_cols=["kind"], execution="cluster").fit(df)
    assert fitted(UpliftTree, df, feature_cols=["kind"], execution="driver") == to_bytes(model.local)
    assert fitted(UpliftTree, df.toPandas(), feature_cols=["kind"]) == to_bytes(model.local)
    segments = model.segments()
    assert segments.uplift.max() == pytest.approx(0.8, abs=0.04)
    assert segments.uplift.min() == pytest.approx(0, abs=0.04)


@pytest.mark.parametrize("estimator", [UpliftForest, UpliftBoosting])
def test_every_column_type_gives_one_model_in_any_time_zone_and_ansi_mode(spark, estimator):
    df = spark.range(0, 1200, 1, 2).selectExpr(
        "id div 600 AS arm",
        "id div 600 * int(id % 7 > 3) + id % 11 / 20 AS `out.come`",
        "1 + id % 3 AS weight",
        "cast(id % 7 / 4 AS decimal(9, 2)) AS `é price`",
        "date_add(DATE '2024-03-30', int(id % 5)) AS day",
        "timestamp_seconds(1711843200 + id % 9 * 1800) AS at",
        "make_timestamp_ntz(2024, 3, 31, int(id % 4), 30, 0) AS wall",
        "array(id % 3, id % 13) AS pair",
        "int(id % 6) AS code",
        "1 AS twin",
        "2 AS Twin",
    )
    df = df.toDF("${arm}", *df.columns[1:])
    options = {"treatment_col": "${arm}", "outcome_col": "out.come", "weight_col": "weight", "num_trees": 6}
    options |= {"feature_cols": df.columns[3:9], "categorical_cols": ["code"]}
    confs, models = ("spark.sql.session.timeZone", "spark.sql.ansi.enabled"), []
    before = [spark.conf.get(conf) for conf in confs]
    try:
        for values in (("UTC", "true"), ("Europe/Berlin", "false")):
            list(map(spark.conf.set, confs, values))
            models.append(estimator(**options).fit(df))
    finally:
        list(map(spark.conf.set, confs, before))
    assert to_bytes(models[0].local) == to_bytes(models[1].local)
    assert models[0].feature_importances.index[0] == "é price" and models[0].local.features[-1].categorical
    with pytest.raises(InputError, match="cannot tell the columns 'twin', 'Twin' apart"):
        estimator(**options | {"feature_cols": ["twin"], "categorical_cols": None}).fit(df)


def test_an_interval_set_after_fitting_holds_everywhere(spark, rows, tmp_path):
    model = UpliftTree(feature_cols=FEATURES, max_depth=1, adjust=False).fit(frame_of(spark, rows, 1))
    model.setParams(interval=0.8).save(tmp_path / "model")
    assert "80% intervals" in str(model) and "uplift_lower" in load(tmp_path / "model").predict(rows)
    model = type(model).load(tmp_path / "model").setParams(interval=None)
    assert "uplift_lower" not in model.predict(rows) and "uplift_lower" not in model.to_sql("t")


def test_caches_are_released_after_success_and_after_an_interrupt(spark, rows, caches, monkeypatch):
    df, options = frame_of(spark, rows, 2), {"max_depth": 1, "execution": "cluster", "prune": False}
    fitted(UpliftTree, df, **options)

    def interrupt(*arguments):
        assert caches[-1].frame.storageLevel.useMemory
        raise KeyboardInterrupt

    monkeypatch.setattr(cluster.ClusterSnapshot, "aggregate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fitted(UpliftTree, df, adjust=False, **options)
    assert len(caches) == 4  # The first fit rewrites its rows for the weights, and again for the baseline.
    assert not any(cached.frame.storageLevel.useMemory for cached in caches)


def test_dropping_the_cache_in_the_middle_changes_no_bit(spark, rows, monkeypatch, by_level):
    df, options = frame_of(spark, rows, 2), {"max_depth": 2, "adjust": False, "prune": False}
    expected, aggregate = fitted(UpliftTree, df, **options), cluster.ClusterSnapshot.aggregate

    def forgetful(source, jobs, step):
        source.frame.unpersist(blocking=True)
        return aggregate(source, jobs, step)

    monkeypatch.setattr(cluster.ClusterSnapshot, "aggregate", forgetful)
    assert fitted(UpliftTree, df, execution="cluster", **options) == expected


@pytest.mark.parametrize("method", ["aggregate", "gather"])
def test_a_source_that_changes_is_refused(spark, rows, monkeypatch, method):
    noise = F.udf(lambda: __import__("random").random(), "double").asNondeterministic()
    df = frame_of(spark, rows.head(500), 2).withColumn("x1", noise())
    run = getattr(cluster.ClusterSnapshot, method)

    def forgetful(source, jobs, step):
        source.frame.unpersist(blocking=True)
        source._cached.frame = source.frame.select("*")
        return run(source, jobs, step)

    monkeypatch.setattr(cluster.ClusterSnapshot, method, forgetful)
    monkeypatch.setattr(cluster, "_WHOLE_BYTES", np.inf if method == "gather" else 0)
    with pytest.raises(InputError, match="changed while it was being read"):
        fitted(UpliftTree, df, execution="cluster", adjust=False)


def test_two_fits_at_once_do_not_disturb_each_other(spark, rows):
    df, options = frame_of(spark, rows, 2), {"max_depth": 2, "adjust": False, "prune": False}
    with ThreadPoolExecutor(2) as pool:
        together = set(pool.map(lambda _: fitted(UpliftTree, df, execution="cluster", **options), range(2)))
    assert together == {fitted(UpliftTree, df, **options)}


def test_spread_keys_reach_every_partition(spark):
    keys = spark.createDataFrame([(key,) for key in spread_keys(spark, 13)], "key int")
    assert sorted(row[0] for row in keys.selectExpr("pmod(hash(key), 13)").collect()) == list(range(13))
