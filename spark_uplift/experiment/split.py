"""A train and test split that depends on the rows alone, not on their order or partitions."""

from numbers import Integral

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from spark_uplift.errors import InputError, require_frame
from spark_uplift.evaluation.arguments import checked_number
from spark_uplift.evaluation.identity import content_hash, content_order, id_rule, spare_name, stable_count
from spark_uplift.evaluation.snapshot import enforce
from spark_uplift.spark.columns import id_hash, quoted
from spark_uplift.spark.session import plain_errors

_SALT = "train_test_split"  # Keeps the split independent of the hashes that a fit takes of the same ids.
_TICKETS = 1 << 40


@plain_errors()
def train_test_split(
    df: DataFrame, test_fraction: float = 0.3, id_col: str | None = None, seed: int = 0
) -> tuple[DataFrame, DataFrame]:
    """Split `df` at random into (train, test). Every row is in exactly one of the two lazy frames.

    Rows that share an `id_col` stay together, and an id keeps its side when the table grows. Without an
    id, each read of either frame shuffles the rows once, so that copies of a row are split independently.
    """
    require_frame("train_test_split", df)
    if not 0 < checked_number("test_fraction", test_fraction) < 1:
        raise InputError(f"test_fraction must lie between 0 and 1, such as 0.3, not {test_fraction!r}.")
    if not isinstance(seed, Integral) or not -(2**63) <= int(seed) < 2**63:
        raise InputError(f"seed must be a whole number, not {seed!r}.")
    if id_col is None:
        # By content alone, all copies would fall on one side. With few discrete features that sorts whole
        # combinations of features, arm and outcome, and biases both sides.
        content = content_hash(df)
        stable_count(df, content)  # A column such as current_timestamp() would put rows on both sides.
        keys = [content, F.row_number().over(Window.partitionBy(content).orderBy(*content_order(df)))]
    else:
        enforce(df, [id_rule(df, id_col)])
        keys = [id_hash(df, id_col)]
    side = spare_name(df, "in_test")
    ticket = F.pmod(F.xxhash64(F.lit(_SALT), F.lit(int(seed)).cast("long"), *keys), F.lit(_TICKETS))
    marked = df.withColumn(side, ticket < int(test_fraction * _TICKETS))
    in_test = F.col(quoted(side))
    return marked.filter(~in_test).drop(side), marked.filter(in_test).drop(side)
