"""Folders on any file system that Spark reaches. Over Spark Connect, its writer is the only way to them."""

import shutil

from pyspark.sql import SparkSession
from pyspark.sql import functions as F


def make_empty(spark: SparkSession, path: str, mode: str) -> None:
    # With no rows, a partitioned write leaves no file but its success mark. In the dynamic mode, which a
    # session may have set, it would also delete none.
    writer = spark.range(0).withColumn("text", F.lit("")).write.partitionBy("id")
    writer.option("partitionOverwriteMode", "static").mode(mode).text(path)


def discard(spark: SparkSession, path: str) -> None:
    """Delete a folder's files. The folder itself goes too if this machine has it mounted, as a volume is."""
    make_empty(spark, path, "overwrite")
    shutil.rmtree(path.removeprefix("file:"), ignore_errors=True)
