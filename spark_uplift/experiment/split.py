"""A train and test split that depends on the rows alone, not on their order, partitions or engine."""

from typing import Any

from spark_uplift.errors import InputError
from spark_uplift.settings import checked_number, checked_setting
from spark_uplift.tables.expressions import Drawn, Hash, Stored
from spark_uplift.tables.frames import as_table, like
from spark_uplift.tables.rules import enforce, present

_SALT = "train_test_split"  # Keeps the split independent of the hashes that a fit takes of the same ids.


def train_test_split(
    df: Any, test_fraction: float = 0.3, id_col: str | None = None, seed: int = 0
) -> tuple[Any, Any]:
    """Split `df` at random into (train, test). Every row is in exactly one of the two.

    Rows that share an `id_col` stay together, and an id keeps its side when the table grows. Without an id,
    copies of a row are split independently; on Spark, each read of either frame then shuffles the rows once.
    """
    if not 0 < checked_number("test_fraction", test_fraction) < 1:
        raise InputError(f"test_fraction must lie between 0 and 1, such as 0.3, not {test_fraction!r}.")
    seed = checked_setting("seed", seed)
    table = as_table(df, {} if id_col is None else {checked_setting("id_col", id_col): "label"})
    copy = table.spare_name("copy")
    if id_col is None:
        # By content alone, all copies would fall on one side. With few discrete features that sorts whole
        # combinations of features, arm and outcome, and biases both sides.
        content = table.row_hash()
        table.count(content)  # A column such as current_timestamp() would put rows on both sides.
        table, hashes = table.numbered(copy, content), Hash((_SALT, seed, content, Stored(copy)))
    else:
        hashes = Hash((_SALT, seed, table.id_hash(id_col)))
        enforce(table, [present(table, id_col)])
    train, test = (table.filter(Drawn(hashes, test_fraction), keep).drop(copy) for keep in (False, True))
    return like(df, train), like(df, test)
