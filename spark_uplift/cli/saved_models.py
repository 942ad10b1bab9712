"""Opening the model that `--model` names."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.local_files import local_path
from spark_uplift.cli.session import start_spark


def local_model(args: Namespace) -> Any:
    """The Spark-free model. Only a folder that is not on this machine needs Spark, and the SPARK options."""
    path = local_path(args.model)
    if path is None:
        return spark_model(args).local
    from spark_uplift.models.storage import load

    return load(str(path))


def spark_model(args: Namespace) -> Any:
    """The `pyspark.ml` Model, from any file system that Spark reaches."""
    start_spark(args)
    from spark_uplift.estimators import load_model

    return load_model(args.model)
