import pyarrow as pa
import pytest

from spark_uplift.tables.stores.local import open_local


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="data.csv"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved


@pytest.fixture
def read(saved):
    """The table of a file with this content. Keywords are the reader's settings."""

    def read(content, roles=None, name="data.csv", **options):
        table = open_local(saved(content, name), roles, options)
        return pa.Table.from_batches(table.batches(), table.schema)

    return read
