"""The peak memory of training and scoring by command, in one process, on a large Parquet file and a large CSV.

python benchmarks/streaming.py [--parquet-rows N] [--csv-rows N] [--data FOLDER]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from harness import Table

FEATURES = ",".join(f"x{i}" for i in range(1, 13))


def peak_megabytes(*words):
    """Of the command's own memory. Pages of mapped files do not count, since the system can drop them."""
    process, peak = psutil.Popen([sys.executable, "-m", "spark_uplift", *map(str, words)]), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    return peak >> 20


def measure(table, path, n_rows):
    if not path.exists():
        peak_megabytes(
            "generate", "nie_wager", "--setup", "B", "--n-features", 12, "--n", n_rows, "--output", path
        )
    n_bytes = sum(file.stat().st_size for file in [path, *path.glob("*")])
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        rows, model, scores = ["--input", path], f"{folder}/model", f"{folder}/scores{path.suffix}"
        train = peak_megabytes(
            "train", *rows, "--feature-cols", FEATURES, "--estimator", "tree", "--output", model
        )
        score = peak_megabytes("score", *rows, "--model", model, "--output", scores)
    table.add(f"`{path.suffix}`, {n_rows:,} rows", *(f"{size:,}" for size in (n_bytes >> 20, train, score)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parquet-rows", type=int, default=20_000_000)
    parser.add_argument("--csv-rows", type=int, default=5_000_000)
    parser.add_argument("--data", type=Path, default=Path("data"), help="where generated tables are kept")
    arguments = parser.parse_args()
    arguments.data.mkdir(exist_ok=True)
    table = Table("streaming", "Input", "Its size, MB", "`train`, a tree, MB", "`score`, MB")
    for suffix, n_rows in (("parquet", arguments.parquet_rows), ("csv", arguments.csv_rows)):
        measure(table, arguments.data / f"nie_wager_{n_rows}.{suffix}", n_rows)
    table.publish()
