"""Choosing the engine, and getting a Spark session: the running one, spark-submit's, or a quiet local one."""

import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import accumulate, chain
from typing import IO, TYPE_CHECKING

from spark_uplift.cli.options import flag_of
from spark_uplift.errors import INSTALL_SPARK, InputError, cause_of
from spark_uplift.tables.stores.filesystems import local_path

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

INSTALL_JAVA = (
    "Spark needs Java 17 or later. Install it (apt install openjdk-17-jre-headless, or brew install "
    "openjdk@17), or point JAVA_HOME at it."
)
_CATALOG = "spark.sql.catalogImplementation"
# On a small input, Java's optimising compiler costs more than it saves.
_QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m"
_SMALL_BYTES = 8 << 20

_started: list["SparkSession"] = []


class SetupError(RuntimeError):
    """pyspark or Java is missing, or Spark does not start."""


def session_for(args: Namespace, need: Callable[[], str | None]) -> "SparkSession | None":
    """None where the command runs in this process. `need` names the part of it that only Spark can do."""
    if args.engine == "local":
        if part := need():
            raise InputError(f"Only Spark can handle {part}. Leave out --engine local.")
        return None
    asking = [flag_of(name) for name in ("master", "jars", "spark_conf") if getattr(args, name)]
    asking += ["--execution cluster"] * (getattr(args, "execution", None) == "cluster")
    asking += ["--engine spark"] * (args.engine == "spark")
    reason = "its environment" if _is_within_spark() else asking[0] if asking else need()
    return _start_spark(args, reason) if reason else None


def _is_within_spark() -> bool:
    if "SPARK_REMOTE" in os.environ or "PYSPARK_GATEWAY_PORT" in os.environ:
        return True
    sql = sys.modules.get("pyspark.sql")  # A process that has not imported it has no session.
    return sql is not None and sql.SparkSession.getActiveSession() is not None


def _start_spark(args: Namespace, reason: str) -> "SparkSession":
    if find_spec("pyspark") is None:
        raise SetupError(f"This command needs pyspark, for {reason}. {INSTALL_SPARK}")
    from pyspark.sql import SparkSession

    if running := SparkSession.getActiveSession():
        return running
    if not args.verbose:
        for logger in ("py4j", "DataFrameQueryContextLogger", "SQLQueryContextLogger"):
            logging.getLogger(logger).setLevel(logging.CRITICAL)
    if "SPARK_REMOTE" in os.environ:
        spark = _session(args.spark_conf)
    elif "PYSPARK_GATEWAY_PORT" in os.environ:
        spark = _submitted_session(args)
    else:
        spark = _local_session(args)
    _started.append(spark)
    if threading.current_thread() is threading.main_thread():
        # pyspark's handler calls the JVM on the connection that it interrupted, which garbles the error.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    return spark


def stop_spark() -> None:
    """Stop a session that `session_for` started, and no other."""
    while _started:
        with suppress(Exception):  # The JVM may have died, and the command's own error says more.
            _started.pop().stop()


def _session(conf: dict[str, str]) -> "SparkSession":
    from pyspark.sql import SparkSession

    return SparkSession.builder.config(map=dict(conf)).getOrCreate()


def _uses_catalog(args: Namespace) -> bool:
    return any(str(vars(args).get(side)).startswith("table:") for side in ("input", "output", "test_output"))


def _submitted_session(args: Namespace) -> "SparkSession":
    """Whatever spark-submit was told stays; `spark_conf` and the Hive catalog only fill gaps."""
    from pyspark import SparkConf, SparkContext

    SparkContext._ensure_initialized()  # Before this, SparkConf cannot see the JVM's settings.
    submitted = SparkConf()
    wanted = ({_CATALOG: "hive"} if _uses_catalog(args) else {}) | args.spark_conf
    return _session({key: value for key, value in wanted.items() if not submitted.contains(key)})


def _local_session(args: Namespace) -> "SparkSession":
    java_home = os.environ.get("JAVA_HOME")
    if shutil.which("java", path=os.path.join(java_home, "bin") if java_home else None) is None:
        raise SetupError(INSTALL_JAVA)
    conf = _local_conf(args)
    if conf["spark.master"].startswith("local"):
        os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ["PYSPARK_DRIVER_PYTHON"] = sys.executable  # Spark's launch scripts look for pyspark with it.
    if args.verbose:
        return _session(conf)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            with _children_write_to(log):
                spark = _session(conf)
        except Exception as error:
            log.seek(0)
            said = log.read()
            if "UnsupportedClassVersionError" in said or "Unable to locate a Java Runtime" in said:
                raise SetupError(INSTALL_JAVA) from error
            cause = cause_of(said if "JAVA_GATEWAY_EXITED" in str(error) else error)
            raise SetupError(f"Spark did not start: {cause}. Add --verbose for its log.") from error
    spark.sparkContext.setLogLevel("OFF")
    return spark


def _has_small_input(args: Namespace) -> bool:
    path = local_path(args.input) if "input" in args else None
    if path is None or not path.exists():
        return False
    sizes = accumulate(file.stat().st_size for file in chain([path], path.rglob("*")) if file.is_file())
    return all(size <= _SMALL_BYTES for size in sizes)


def _local_conf(args: Namespace) -> dict[str, str]:
    master = args.master or "local[*]"
    conf = {"spark.master": master, "spark.app.name": "spark-uplift", "spark.ui.showConsoleProgress": "false"}
    if not args.verbose:  # To say which line of Python made a column, pyspark calls the JVM several times.
        conf["spark.python.sql.dataFrameDebugging.enabled"] = "false"
    if master.startswith("local"):
        java_options = f"-Dderby.stream.error.file={os.devnull} {_QUICK_JVM * _has_small_input(args)}"
        conf |= {
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.memory": "4g",
            "spark.driver.extraJavaOptions": java_options,
            "spark.ui.enabled": "false",
            "spark.sql.shuffle.partitions": str(2 * (os.cpu_count() or 1)),
            "spark.sql.legacy.javaCharsets": "true",  # Otherwise Spark 4 refuses windows-1252.
        }
    if _uses_catalog(args):
        conf[_CATALOG] = "hive"
    if args.jars:
        if missing := [jar for jar in args.jars if not os.path.isfile(jar)]:
            raise InputError(f"--jars names {missing[0]}, which is not a file.")
        jars = [os.path.abspath(jar) for jar in args.jars]
        # Java finds a JDBC driver by its URL only on the class path that the JVM started with.
        conf |= {"spark.jars": ",".join(jars), "spark.driver.extraClassPath": os.pathsep.join(jars)}
    return conf | args.spark_conf


@contextmanager
def _children_write_to(log: IO[str]) -> Iterator[None]:
    """The JVM, and through it every Python worker, keeps the stdout and stderr that it starts with."""
    sys.stdout.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in saved:
            os.dup2(log.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
