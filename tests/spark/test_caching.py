"""Where caching is refused, a scratch folder gives the same results and is left empty."""

import random
from contextlib import contextmanager

import pytest

from spark_uplift import InputError, UpliftTree, datasets, evaluate
from spark_uplift.models.archive import to_bytes
from spark_uplift.tables.spark import cache as caching
from spark_uplift.tables.spark import cluster, folders
from spark_uplift.tables.spark.messages import SCHEMA, collected, from_batches, plain_errors, to_batches

TREE = {"feature_cols": ["x1", "x2"], "max_depth": 2, "prune": False}


@pytest.fixture(scope="module")
def df(spark):
    return spark.createDataFrame(datasets.local("nie_wager", 3000, setup="B"))


@pytest.fixture
def no_cache(df, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("[NOT_SUPPORTED_WITH_SERVERLESS] PERSIST TABLE is not supported")

    monkeypatch.setattr(type(df), "persist", refuse)
    monkeypatch.delenv(caching.SCRATCH_VARIABLE, raising=False)


@pytest.fixture
def scratch(no_cache, tmp_path, monkeypatch):
    monkeypatch.setenv(caching.SCRATCH_VARIABLE, str(tmp_path))
    return tmp_path


@contextmanager
def conf(spark, key, value):
    spark.conf.set(key, value)
    try:
        yield
    finally:
        spark.conf.unset(key)


def test_training_and_evaluation_give_the_same_results(df, scratch, on_the_cluster, monkeypatch):
    monkeypatch.setattr("spark_uplift.experiment.sample._FEWEST_ROWS", 1000)  # So the source is read again.
    monkeypatch.setattr("spark_uplift.experiment.sample._ROWS", 1000)
    on_driver = UpliftTree(execution="driver", **TREE).fit(df)
    assert to_bytes(UpliftTree(execution="cluster", **TREE).fit(df).local) == to_bytes(on_driver.local)
    scored = on_driver.transform(df)
    expected = evaluate(scored).qini
    on_the_cluster()
    assert evaluate(scored).qini == pytest.approx(expected, rel=1e-3)
    assert not list(scratch.iterdir())


def test_messages_stay_whole_when_a_file_is_split(spark, scratch, monkeypatch):
    messages = {key: random.Random(key).randbytes(50_000) for key in range(40)}

    def build(size):
        def write(batches):
            list(batches)
            return to_batches(messages.items(), size)

        return spark.range(0, 1, 1, 1).mapInArrow(write, SCHEMA)

    monkeypatch.setitem(caching._PARQUET, "parquet.block.size", "200000")
    with conf(spark, "spark.sql.files.maxPartitionBytes", "500000"):
        cached = caching.cache(spark, build)
        by_task = collected(cached.frame, lambda batches: [dict(from_batches(batches))])
    cached.release()
    assert sum(map(bool, by_task)) > 2
    assert {key: data for task in by_task for key, data in task.items()} == messages


def test_an_interrupted_fit_leaves_nothing(df, scratch, monkeypatch):
    def interrupt(*arguments):
        assert list(scratch.rglob("*.parquet"))
        raise KeyboardInterrupt

    monkeypatch.setattr(cluster.ClusterSnapshot, "aggregate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        UpliftTree(execution="cluster", adjust=False, **TREE).fit(df)
    assert not list(scratch.iterdir())


def test_a_failed_write_leaves_nothing_and_keeps_its_message(spark, scratch):
    def fail(batches):
        yield from to_batches([(0, "written")])
        raise InputError("A bad row.")

    with pytest.raises(InputError, match=r"^A bad row\.$"), plain_errors():
        caching.cache(spark, lambda size: spark.range(0, 1, 1, 1).mapInArrow(fail, SCHEMA))
    assert not list(scratch.iterdir())


def test_a_missing_or_unwritable_scratch_folder_is_named(df, no_cache, tmp_path, monkeypatch):
    tree = UpliftTree(execution="cluster", **TREE)
    with pytest.raises(InputError, match=r"refused to cache.*SPARKML_TEMP_DFS_PATH"):
        tree.fit(df)
    (tmp_path / "file").touch()
    monkeypatch.setenv(caching.SCRATCH_VARIABLE, str(tmp_path / "file"))
    with pytest.raises(InputError, match=r"cannot write in .*file.*SPARKML_TEMP_DFS_PATH"):
        tree.fit(df)


def test_spark_alone_empties_a_folder_even_in_dynamic_overwrite_mode(spark, tmp_path):
    (tmp_path / "old").write_text("rows")
    with conf(spark, "spark.sql.sources.partitionOverwriteMode", "dynamic"):
        folders.make_empty(spark, str(tmp_path), "overwrite")
    assert not (tmp_path / "old").exists()
