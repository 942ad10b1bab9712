"""Reading a local CSV file of 15 columns, against bare pyarrow.csv: python benchmarks/reading.py [ROWS]"""

import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from spark_uplift.tables.stores.local import open_local


def cpu_seconds(function, *arguments, **options):
    start = time.process_time()
    result = function(*arguments, **options)
    return result, time.process_time() - start


def table(n_rows):
    random = np.random.default_rng(0)
    columns = {f"f{i}": random.normal(size=n_rows) for i in range(4)}
    columns |= {f"money{i}": random.uniform(0, 5000, n_rows).round(2) for i in range(3)}
    columns |= {f"count{i}": random.integers(0, 3000, n_rows) for i in range(5)}
    columns["city"] = pa.array(["Köln", "Paris", "São Paulo", "Leeds"]).take(random.integers(0, 4, n_rows))
    columns["day"] = pa.array(random.integers(19_000, 20_000, n_rows, np.int32)).cast(pa.date32())
    columns["at"] = pa.array(random.integers(1.6e9, 1.7e9, n_rows)).cast(pa.timestamp("s"))
    return pa.table(columns)


def measure(path, names, sep):
    opened, first = cpu_seconds(open_local, path, dict.fromkeys(names, "feature"))
    _, each = cpu_seconds(sum, map(len, opened.batches()))
    _, bare = cpu_seconds(csv.read_csv, path, parse_options=csv.ParseOptions(delimiter=sep))
    print(f"{path.name}: opening {first:.1f} s, each pass {each:.1f} s, pyarrow.csv {bare:.1f} s of CPU")


if __name__ == "__main__":
    rows = table(int(sys.argv[1]) if sys.argv[1:] else 2_000_000)
    with tempfile.TemporaryDirectory() as folder:
        plain, european = Path(folder, "plain.csv"), Path(folder, "european.csv")
        csv.write_csv(rows, plain)
        text = plain.read_text("utf-8").replace(",", ";").replace(".", ",")
        european.write_text(re.sub(r"(\d{4})-(\d\d)-(\d\d)", r"\3/\2/\1", text), "utf-8")
        measure(plain, rows.column_names, ",")
        measure(european, rows.column_names, ";")
