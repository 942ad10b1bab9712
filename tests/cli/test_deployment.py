"""The command line as its own process, against a real metastore, database and cluster."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from postgres_server import PASSWORD

import spark_uplift

pytestmark = [
    pytest.mark.deployment,
    pytest.mark.skipif("SPARK_UPLIFT_TEST_CONNECT" in os.environ, reason="these start classic sessions"),
]

ROOT = Path(__file__).resolve().parents[2]
DRIVER = Path("/usr/share/java/postgresql.jar")
ENV = {key: value for key, value in os.environ.items() if not key.startswith(("PYSPARK_", "SPARK_"))}


def run(command, folder, **env):
    command = [str(word) for word in command]
    return subprocess.run(command, cwd=folder, env=ENV | env, capture_output=True, text=True, timeout=600)


def script_of(*commands):
    """Several commands in one JVM. Each prints its exit code and stderr as a line of JSON."""
    return f"""
import contextlib, io, json
from spark_uplift.cli import main as program
stop, program.stop_spark = program.stop_spark, lambda: None
for words in {[[str(word) for word in command] for command in commands]!r}:
    with contextlib.redirect_stderr(io.StringIO()) as err, contextlib.redirect_stdout(io.StringIO()):
        code = program.main(words)
    print(json.dumps([code, err.getvalue()]))
stop()
"""


@pytest.fixture(scope="module")
def postgres(postgres_server):
    """The server's JDBC URL, a function that runs SQL there, and its log."""
    if not DRIVER.exists():
        pytest.skip("needs Debian's libpostgresql-jdbc-java")
    return (
        f"jdbc:postgresql://127.0.0.1:{postgres_server.port}/postgres",
        postgres_server.sql,
        postgres_server.log,
    )


def test_the_demo_is_quiet_and_right(tmp_path):
    result = run(
        [sys.executable, "-m", "spark_uplift", "demo", "--n", 30_000, "--summary", "s.json"], tmp_path
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "rows in Spark" in result.stdout and "true effect" in result.stdout
    leaves = pd.DataFrame(json.loads((tmp_path / "s.json").read_text())["result"]["leaves"])
    assert len(leaves) >= 3
    assert ((leaves.uplift - leaves.true_uplift).abs() < leaves.uplift_upper - leaves.uplift_lower).all()
    assert "beats random targeting" in (tmp_path / "out/demo-report.html").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "s.json"]


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    """A folder where the laptop example has run, with a Hive metastore that holds the table `experiment`."""
    folder = tmp_path_factory.mktemp("warehouse")
    laptop, criteo = (["--config", ROOT / f"conf/{name}.toml"] for name in ("laptop", "criteo"))
    script = script_of(
        ["generate", *laptop, "--n", 3000, "--output", "table:experiment"],
        ["generate", *laptop, "--n", 4000, "--output", "table:experiment"],
        ["generate", *laptop, "--n", 4000],
        *([command, *laptop] for command in ("train", "show", "score")),
        ["generate", *criteo, "--n", 5000],
        ["train", *criteo, "--num-trees", 4, "--max-depth", 2],
        ["score", *criteo],
    )
    result = run([sys.executable, "-c", script], folder)
    assert (result.stdout.splitlines(), result.stderr) == (['[0, ""]'] * 9, "")
    return folder


def test_the_examples_score_their_data(warehouse):
    scores = pd.read_csv(warehouse / "out/laptop/scores.csv")
    assert scores.uplift.corr(scores.true_uplift) > 0.6
    assert len(pd.read_parquet(warehouse / "out/criteo/scores", columns=["id", "uplift"])) == 5000


def test_spark_submit_ships_a_zip_and_goes_from_table_to_table(warehouse, tmp_path, cluster_environment):
    archive = shutil.make_archive(tmp_path / "code/spark_uplift", "zip", ROOT, "spark_uplift")
    os.chmod(archive, 0o444)
    # Without `site`, Python sees the dependencies but not this package's editable install.
    python = tmp_path / "python"
    packages = sysconfig.get_path("purelib")
    python.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{packages}" exec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    env, home = cluster_environment, Path(cluster_environment["SPARK_HOME"])
    submit = [home / "bin/spark-submit", "--master", "local-cluster[2,1,1024]"]
    submit += ["--conf", "spark.ui.enabled=false", "--conf", "spark.sql.shuffle.partitions=2"]
    job = ROOT / "jobs/uplift.py"
    shared = ["--config", ROOT / "conf/laptop.toml", "--input", "table:experiment", "--master", "local[1]"]

    words = [job, "train", *shared, "--output", "submitted", "--execution", "cluster"]
    trained = run([*submit, *words], warehouse, **env, PYSPARK_PYTHON=sys.executable)
    assert trained.returncode == 0, trained.stdout[-3000:]
    assert "Registered executor" in trained.stderr  # spark-submit's master won.
    # Only scoring runs from the zip, because there every process compiles its kernels anew.
    words = ["--py-files", archive, job, "score", *shared, "--model", "submitted", "--output", "table:scores"]
    scored = run([*submit, *words, "--summary", "s.json"], warehouse, **env, PYSPARK_PYTHON=str(python))
    assert scored.returncode == 0, scored.stdout[-3000:]
    assert json.loads((warehouse / "s.json").read_text())["result"]["rows"] == 4000
    on_cluster = pd.read_parquet(warehouse / "spark-warehouse/scores", columns=["id", "uplift"]).sort_values(
        "id"
    )
    on_laptop = pd.read_csv(warehouse / "out/laptop/scores.csv", float_precision="round_trip").sort_values(
        "id"
    )
    assert on_cluster.uplift.tolist() == on_laptop.uplift.tolist()


def test_postgresql_is_read_in_parts_and_replaced_whole_and_its_password_stays_secret(warehouse, postgres):
    url, sql, server_log = postgres
    features = ", ".join(f"random() AS x{i}" for i in range(1, 7))
    sql(f"CREATE TABLE people AS SELECT nullif(id, 500) AS id, {features} FROM generate_series(1, 900) AS id")
    sql("CREATE TABLE guarded (id bigint CHECK (id < 100), uplift float8, best_arm text, arm_uplift text)")
    sql("ALTER TABLE guarded ADD arm_outcome text, ADD leaf int; INSERT INTO guarded (id) VALUES (-1)")
    nightly = ["score", "--config", ROOT / "conf/nightly.toml", "--model", "out/laptop/model", "--verbose"]
    nightly += ["--input", "table:experiment", "--output", url, "--jars", DRIVER]
    people = ["--input", url, "--input-options", "dbtable=people", "user=uplift"]
    script = script_of(
        nightly,
        [*nightly, *people, "partitionColumn=id", "numPartitions=3"],
        [*nightly, "--no-overwrite"],
        [*nightly, "--output-options", "dbtable=guarded"],
        [*nightly, *people, "--input-password-env", "WRONG"],
        [*nightly, "--output", "jdbc:nodriver:marketing"],
    )
    result = run(
        [sys.executable, "-c", script], warehouse, SPARK_UPLIFT_JDBC_PASSWORD=PASSWORD, WRONG="n0t-it"
    )
    codes, errors = zip(*map(json.loads, result.stdout.splitlines()), strict=True)

    assert codes == (0, 0, 2, 1, 2, 2), errors
    causes = ("--overwrite", "check constraint", "authentication", "no JDBC driver")
    for error, cause in zip(errors[2:], causes, strict=True):
        assert cause in error.splitlines()[-1]
    assert sql("SELECT count(*), count(id), count(arm_uplift::json) FROM uplift_scores") == "900|899|900"
    assert sql("SELECT id FROM guarded") == "-1"
    assert sql("SELECT count(*) FROM pg_tables WHERE tablename LIKE 'spark_uplift%'") == "0"
    assert len(set(re.findall(r"FROM people\s+WHERE \W*id.*", server_log.read_text()))) == 3
    written = b"".join(path.read_bytes() for path in warehouse.rglob("*") if path.is_file())
    for secret in (PASSWORD, "n0t-it"):
        assert secret not in result.stdout + result.stderr and secret.encode() not in written


def test_a_database_table_is_replaced_only_where_no_other_rows_suffer(warehouse, postgres):
    url, sql, _ = postgres
    columns = (
        "id bigint PRIMARY KEY, uplift float8, best_arm text, arm_uplift text, arm_outcome text, leaf int"
    )
    for name in ("referred", "plain"):
        sql(f"CREATE TABLE {name} ({columns}); INSERT INTO {name} (id) VALUES (-1)")
    sql(
        "CREATE TABLE orders (id bigint REFERENCES referred ON DELETE CASCADE); INSERT INTO orders VALUES (-1)"
    )
    sql("CREATE VIEW shown AS SELECT * FROM plain")
    score = [
        "score",
        "--model",
        "out/laptop/model",
        "--input",
        "out/laptop/experiment.parquet",
        "--keep-cols",
        "id",
    ]
    score += ["--output", url, "--jars", DRIVER, "--overwrite", "--output-options", "user=uplift"]
    tasks_commit_twice = """
from pyspark.sql import DataFrameWriter
save = DataFrameWriter.save
DataFrameWriter.save = lambda writer: [save(writer), save(writer.mode("append"))]
"""
    script = script_of(
        *([*score, f"dbtable={name}"] for name in ("public.referred", "shown", "plain", "fresh"))
    )
    result = run(
        [sys.executable, "-c", tasks_commit_twice + script], warehouse, SPARK_UPLIFT_JDBC_PASSWORD=PASSWORD
    )
    codes, errors = zip(*map(json.loads, result.stdout.splitlines()), strict=True)

    assert codes == (2, 2, 1, 1), errors
    causes = ("foreign key of orders", "is a view", "took 8,000 rows", "took 8,000 rows")
    assert all(cause in error for error, cause in zip(errors, causes, strict=True)), errors
    assert [sql(f"SELECT id FROM {name}") for name in ("referred", "orders", "plain")] == ["-1"] * 3
    assert sql("SELECT count(*) FROM pg_tables WHERE tablename ~ 'spark_uplift|fresh'") == "0"


def test_hive_keeps_the_partitions_and_rows_of_a_table_that_is_replaced(warehouse):
    score = ["score", "--model", "out/laptop/model", "--input", "table:experiment", "--overwrite"]
    script = f"""
from pyspark.sql import SparkSession
from spark_uplift.cli.main import main
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", False).enableHiveSupport().getOrCreate()
spark.table("experiment").limit(9).write.partitionBy("treatment").saveAsTable("parted")
code = main({[*score, "--output", "table:parted"]})
print(code, spark.sql("SHOW PARTITIONS parted").count(), spark.table("parted").filter("uplift < 99").count())
"""
    result = run(
        [sys.executable, "-c", script], warehouse, PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1"
    )
    assert result.stdout.splitlines()[-1] == "0 2 4000", result.stderr[-2000:]


def stop_while_writing(words, folder, how):
    """Signal a command once it has begun a file in its draft. Returns its exit code."""

    def is_writing():
        return any(
            ".spark-uplift." in top and any("part-" in name for name in names)
            for top, _, names in os.walk(folder)
        )

    command = [sys.executable, "-m", "spark_uplift", *map(str, words)]
    with subprocess.Popen(command, cwd=folder, env=ENV, start_new_session=True) as job:
        try:
            while not is_writing():
                assert job.poll() is None
                time.sleep(0.002)
            os.killpg(job.pid, how) if how == signal.SIGKILL else job.send_signal(how)
            return job.wait(60)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
@pytest.mark.parametrize("kind", ["local", "spark"])
def test_score_stopped_while_writing_leaves_the_old_output(warehouse, tmp_path, how, kind):
    (tmp_path / "out").mkdir()
    pd.DataFrame({"id": [1, 2]}).to_parquet(tmp_path / "out/part-0.parquet")
    pd.DataFrame({f"x{i}": np.zeros(2_000_000) for i in range(1, 7)}).to_parquet(tmp_path / "in")
    words = ["score", "--model", warehouse / "out/laptop/model", "--input", "in", "--output", "out"]
    code = stop_while_writing([*words, "--overwrite", "--summary", "s.json", "--engine", kind], tmp_path, how)
    assert pd.read_parquet(tmp_path / "out").id.tolist() == [1, 2]
    if how == signal.SIGTERM:
        assert (code, json.loads((tmp_path / "s.json").read_text())["status"]) == (130, "interrupted")
        assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out", "s.json"]


@pytest.mark.parametrize(
    ("after", "is_new"), [("models.storage.pq.write_table", False), ("tables.stores.drafts._exchange", True)]
)
def test_train_killed_while_writing_leaves_a_whole_model(warehouse, tmp_path, after, is_new):
    shutil.copytree(warehouse / "out/laptop/model", tmp_path / "model")
    words = ["train", "--input", warehouse / "out/laptop/experiment.parquet", "--feature-cols", "x1"]
    words += ["--estimator", "tree", "--max-depth", 1, "--no-adjust", "--output", "model", "--overwrite"]
    killing = f"""
import os, spark_uplift.models.storage
step = spark_uplift.{after}
spark_uplift.{after} = lambda *given, **named: [step(*given, **named), os.kill(os.getpid(), 9)]
"""
    assert run([sys.executable, "-c", killing + script_of(words)], tmp_path).returncode == -signal.SIGKILL
    assert len(spark_uplift.load(tmp_path / "model").column_kinds) == (1 if is_new else 6)
