import os
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(items):
    for item in items:
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.spark)
            item.add_marker(pytest.mark.xdist_group("spark"))  # One worker keeps the one JVM.


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """A classic local session, or a Spark Connect one when SPARK_UPLIFT_TEST_CONNECT is set."""
    from pyspark.sql import SparkSession

    os.environ["PYSPARK_PYTHON"] = sys.executable
    builder = SparkSession.builder
    connect = os.environ.get("SPARK_UPLIFT_TEST_CONNECT")
    session = (
        (builder.remote("local[2]") if connect else builder.master("local[2]"))
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.driver.bindAddress", "127.0.0.1")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.sql.shuffle.partitions", "4")
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .getOrCreate()
    )
    yield session
    session.stop()


@pytest.fixture
def on_the_cluster(monkeypatch):
    """Call it to keep even the smallest snapshot on the executors, and to merge summaries there too."""

    def start():
        monkeypatch.setattr("spark_uplift.tables.spark.table._AUTO_DRIVER_BYTES", 0)
        monkeypatch.setattr("spark_uplift.tables.spark.table._AUTO_LAPTOP_BYTES", 0)
        monkeypatch.setattr("spark_uplift.tables.spark.messages._DIRECT_TASKS", 1)
        monkeypatch.setattr("spark_uplift.tables.spark.messages._MERGERS", 2)

    return start


@pytest.fixture(scope="session")
def real_data():
    """A folder of public experiments kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public experiments are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def postgres_server():
    from postgres_server import running

    with running() as server:
        yield server


@pytest.fixture
def cluster_environment(tmp_path):
    """The variables with which a `local-cluster` master starts separate executor processes."""
    import pyspark

    home = tmp_path / "spark"  # A standalone worker writes under SPARK_HOME.
    home.mkdir()
    for part in Path(pyspark.__file__).parent.iterdir():
        (home / part.name).symlink_to(part)
    scala = "2.12" if pyspark.__version__ < "4" else "2.13"
    return {"SPARK_HOME": str(home), "SPARK_SCALA_VERSION": scala, "SPARK_LOCAL_IP": "127.0.0.1"}


@pytest.fixture
def mounted(spark, tmp_path):
    """`tmp_path` as a remote file system: a URL that Hadoop's mount table resolves to it."""
    if not hasattr(spark, "_jvm"):
        pytest.skip("Spark Connect cannot rename")
    table = uuid.uuid4().hex
    spark.conf.set(setting := f"fs.viewfs.mounttable.{table}.link./mount", tmp_path.as_uri())
    yield f"viewfs://{table}/mount"
    spark.conf.unset(setting)
