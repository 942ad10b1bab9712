"""What the speed and accuracy benchmarks share: a session, timing, and writing results into docs/."""

import os
import re
import sys
import time
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
CRITEO = {"feature_cols": [f"f{i}" for i in range(12)], "outcome_col": "visit"}


def session(memory, master=None):
    from pyspark.sql import SparkSession

    os.environ["PYSPARK_PYTHON"] = sys.executable
    return (
        SparkSession.builder.master(master or f"local[{len(os.sched_getaffinity(0))}]")
        .config("spark.driver.memory", memory)
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.log.level", "ERROR")
        .config("spark.ui.showConsoleProgress", "false")
        .getOrCreate()
    )


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - start


class Table:
    """Prints each row as it comes, and keeps a page of docs/ up to date between its markers for `name`."""

    def __init__(self, name, *header, page="benchmarks.md"):
        self.name, self.page, self.rows = name, DOCS / page, [header, ["---"] * len(header)]
        print(f"\n{name}:", *header, sep=" | ", flush=True)

    def add(self, *cells):
        print(*cells, sep=" | ", flush=True)
        self.rows.append(cells)

    def publish(self):
        page, marker = self.page, f"<!-- {self.name} -->"
        lines = "".join(f"| {' | '.join(map(str, row))} |\n" for row in self.rows)
        between = re.compile(f"{marker}.*?{marker}", re.DOTALL)
        page.write_text(between.sub(lambda _: f"{marker}\n\n{lines}\n{marker}", page.read_text()))
