"""Parquet text that is read dictionary-encoded gives what plain text does."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spark_uplift import UpliftTree, train_test_split
from spark_uplift.experiment import sample
from spark_uplift.tables.expressions import Plain
from spark_uplift.tables.frames import as_table


def test_a_file_of_repetitive_text_is_split_fitted_and_scored_as_its_rows_are(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_ROWS", 4000)  # So that the rows are not read whole as their own sample.
    random, n = np.random.default_rng(0), 12_000
    city, treated = random.integers(400, size=n), random.integers(2, size=n)
    rows = pa.table(
        {
            "city": pa.array([f"city {k}" for k in city], mask=city % 50 == 0),
            "treatment": np.array(["none", "mail"])[treated],
            "outcome": treated * (city % 2) + random.normal(size=n),
        }
    )
    pq.write_table(rows, path := tmp_path / "rows.parquet", row_group_size=7000)
    assert pa.types.is_dictionary(as_table(path).collect({"c": Plain("city", encoded=True)})["c"].type)

    assert train_test_split(path) == train_test_split(rows)
    from_file, from_rows = (
        UpliftTree(feature_cols=["city"], control="none").fit(data) for data in (path, rows)
    )
    assert from_file.transform(path) == from_rows.transform(rows)
    assert len(from_file.transform(path)["uplift"].unique()) > 1
