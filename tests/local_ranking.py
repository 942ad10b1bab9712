"""The filters on pandas frames whose features start with x."""

import pyarrow as pa

from spark_uplift import rank_features


def ranked(frame, method, order=1, batch_rows=700):
    table = pa.Table.from_batches(pa.Table.from_pandas(frame).to_batches(batch_rows))
    names = [name for name in frame if name.startswith("x")]
    return rank_features(table, names, control=0, method=method, order=order).set_index("feature")
