"""The filters on pandas frames, through the same summing and scoring code as Spark uses."""

import pyarrow as pa

from spark_uplift.bins.features import InputColumn
from spark_uplift.bins.intake import Facts
from spark_uplift.evaluation.ranking.features import Filter
from spark_uplift.models.frames import arrow_kind


def ranked(frame, method, order=1, batch_rows=700):
    """rank_features with no JVM, as two tasks."""
    names, y = [name for name in frame if name.startswith("x")], frame.outcome.astype(float)
    arrays = {f"c{i}": pa.array(frame[name], from_pandas=True) for i, name in enumerate(names)}
    kinds = [arrow_kind(array.type) for array in arrays.values()]
    columns = [InputColumn(name, kind, kind == "string") for name, kind in zip(names, kinds, strict=True)]
    by_arm = y.groupby(frame.treatment)
    facts = Facts(
        tuple(by_arm.groups),
        tuple(by_arm.size()),
        tuple(by_arm.mean()),
        y.isin((0, 1)).all(),
        y.min(),
        y.max(),
    )
    table = pa.table(arrays | {"arm": frame.treatment.to_numpy(), "outcome": y.to_numpy()})
    steps, batches = Filter(method, 10, order, columns, facts), table.to_batches(batch_rows)
    summer = steps.summer(table)
    return steps.ranking(summer, [*summer(batches[::2]), *summer([]), *summer(batches[1::2])]).set_index(
        "feature"
    )
