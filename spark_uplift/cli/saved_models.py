"""Opening the model that `--model` names."""

from argparse import Namespace
from typing import TYPE_CHECKING

from spark_uplift.cli.local_files import local_path
from spark_uplift.cli.session import start_spark

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from spark_uplift.models.base import Model


def open_model(args: Namespace, spark: "SparkSession | None" = None) -> "Model":
    """A folder on this machine is read directly, which takes no Spark job. Any other needs the SPARK options.

    Pass the command's session, if it has one: on a cluster, a path with no scheme may not be local.
    """
    from spark_uplift.models.archive import load, read_model

    if spark is None:
        path = local_path(args.model)
    else:
        from spark_uplift.tables.stores.paths import on_this_machine

        path = on_this_machine(spark, args.model)
    if path is not None and (spark is None or path.exists()):
        return load(path)
    spark = spark or start_spark(args)
    return read_model(args.model, spark)[1]
