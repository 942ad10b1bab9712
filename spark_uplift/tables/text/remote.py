"""CSV and JSON through Spark. Spark parts the files into lines, and its tasks run the code that local files get."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from itertools import groupby
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.errors import InputError
from spark_uplift.tables.spark.table import SparkTable
from spark_uplift.tables.text.dialect import LISTING_OPTIONS, READ_OPTIONS, checked_options
from spark_uplift.tables.text.layout import Layout, find_layout
from spark_uplift.tables.text.looks import Survey, all_merged, survey
from spark_uplift.tables.text.readings import Opened, Plan, Roles, roles_of, typed_in_json
from spark_uplift.tables.text.splitter import note_skipped, split

Batches = Iterator[pa.RecordBatch]
_TYPES = {
    pa.string(): T.StringType(),
    pa.bool_(): T.BooleanType(),
    pa.int64(): T.LongType(),
    pa.float64(): T.DoubleType(),
    pa.date32(): T.DateType(),
    pa.timestamp("us"): T.TimestampNTZType(),
    pa.timestamp("us", "UTC"): T.TimestampType(),
    pa.list_(pa.float64()): T.ArrayType(T.DoubleType()),
}


def read_csv(
    spark: SparkSession,
    name: str,
    roles: Roles | None = None,
    options: Mapping[str, str] | None = None,
    *,
    keep_text: bool = False,
) -> Opened:
    given = checked_options(options, READ_OPTIONS + LISTING_OPTIONS)
    listing = {key: given[key] for key in map(str.lower, LISTING_OPTIONS) if key in given}
    files = spark.read.schema("_line string").options(**listing, lineSep="\n").text(name)
    lines = files.selectExpr(
        "cast(_line as binary) line", "_metadata.file_path path", "_metadata.file_block_start start"
    )
    top = lines.filter("start = 0").limit(400).collect()
    head = b"".join(row.line + b"\n" for row in top if row.path == top[0].path)
    # Quoted line breaks and UTF-16 can be read only by a task that has the whole file.
    text = F.decode("line", "ISO-8859-1")
    is_odd = (F.length(text) - F.length(F.replace(text, F.lit(given.get("quote", '"'))))) % 2 == 1
    needs_whole = F.max(is_odd | text.contains("\0"))
    foreign = F.max(F.when(text.rlike(r"[^\x00-\x7f]"), F.col("line")))
    by_file = lines.groupBy("path").agg(needs_whole, foreign).collect()
    samples = [(unquote(path), bytes(sample or b"")) for path, _, sample in by_file]
    layout = find_layout(unquote(top[0].path) if top else name, head, samples, roles or (), given)
    if len({column.casefold() for column in layout.names}) < len(layout.names):
        raise InputError(
            f"The header of {name} has names that differ only in letter case. Rename all but one."
        )
    if any(whole for _, whole, _ in by_file):
        numbered = lines.withColumn("position", F.monotonically_increasing_id()).repartitionByRange("path")
        lines = numbered.sortWithinPartitions("path", "start", "position").select(
            "line", "path", F.lit(0).alias("start")
        )
    keys = [key for key in files.columns[1:] if key not in layout.names]
    cells, needs = partial(_cells, layout, keys), roles_of([*layout.names, *keys], roles)
    plan = Plan.of(
        _surveys(lines, cells, list(needs), given, name), needs, given, layout.dialect.sep, keep_text
    )
    schema = T.StructType([T.StructField(field.name, _TYPES[field.type]) for field in plan.schema])
    df = lines.mapInArrow(
        lambda some: (plan.batch(b, plan.schema.names) for b in cells(some, Counter())), schema
    )
    return plan.opened(SparkTable(df), layout.dialect)


def _cells(layout: Layout, keys: list[str], batches: Batches, skipped: Counter[str]) -> Batches:
    """A task has one or more pieces of files, each a run of lines."""

    def runs() -> Iterator[tuple[str, pa.Array]]:
        for lines, paths, starts in (batch.columns for batch in batches):
            pieces = pc.run_end_encode(
                pc.binary_join_element_wise(starts.cast("string"), paths.cast("string"), " ")
            )
            grouped = pa.ListArray.from_arrays([0, *pieces.run_ends.to_pylist()], lines.cast("binary"))
            yield from zip(pieces.values.to_pylist(), pc.binary_join(grouped, b"\n"), strict=True)

    for piece, run in groupby(runs(), lambda pair: pair[0]):
        start, path = piece.split(" ", 1)
        with tempfile.TemporaryFile() as stream:
            stream.writelines(b"\n" * (i > 0) + data.as_py() for i, (_, data) in enumerate(run))
            stream.write(b"\n" * (stream.tell() % 2))  # Spark drops the last, which UTF-16 may need.
            stream.seek(0)
            yield from split(stream, layout, unquote(path), keys, skipped, top=start == "0")


def _surveys(
    df: DataFrame, cells: Callable[..., Batches], names: list[str], options: Mapping[str, str], name: str
) -> dict[str, Survey]:
    def task(batches: Batches) -> Batches:
        skipped, found = Counter[str](), {column: Survey() for column in names}
        try:
            for batch in cells(batches, skipped):
                found = all_merged(found, {column: survey(batch[column], options) for column in names})
            yield pa.record_batch([[pickle.dumps((found, skipped, None))]], ["result"])
        except InputError as error:  # Raised here, it would be retried, and come back as a stack trace.
            yield pa.record_batch([[pickle.dumps((found, skipped, error))]], ["result"])

    results = [pickle.loads(row[0]) for row in df.mapInArrow(task, "result binary").collect()]
    for error in filter(None, (error for *_, error in results)):
        raise error
    note_skipped(sum((skipped for _, skipped, _ in results), Counter()), name)
    return reduce(all_merged, (found for found, *_ in results), {column: Survey() for column in names})


def with_needed_types(df: DataFrame, roles: Roles | None) -> DataFrame:
    """For JSON, which has no dates, and where one quoted number or "NA" makes a whole column text."""
    names = df.columns
    numbered = df.toDF(*(f"c{i}" for i in range(len(names))))  # Spark 3 stumbles on dots in names.
    if not (needs := typed_in_json([name for name, kind in df.dtypes if kind == "string"], roles)):
        return df

    def cells(batches: Batches, _: object = None) -> Batches:
        return (pa.record_batch(batch.columns, names) for batch in batches)

    plan = Plan.of(_surveys(numbered, cells, list(needs), {}, ""), needs, {})
    fields = [
        T.StructField(f.name, _TYPES[plan.readings[f.name].type]) if f.name in needs else f for f in df.schema
    ]
    return numbered.mapInArrow(lambda some: (plan.batch(b, names) for b in cells(some)), T.StructType(fields))
