"""CSV and JSON through Spark. Spark parts the files into lines, and its tasks run the code that local files get."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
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
from spark_uplift.tables.text.dialect import (
    LISTING_OPTIONS,
    READ_OPTIONS,
    Layout,
    checked_options,
    find_encoding,
    find_layout,
)
from spark_uplift.tables.text.looks import Survey, all_merged, survey
from spark_uplift.tables.text.readings import Opened, Plan, Roles, roles_of, typed_in_json
from spark_uplift.tables.text.splitter import TOTAL, note_skipped, split

Batches = Iterator[pa.RecordBatch]
_TYPES = {
    **{
        pa.string(): T.StringType(),
        pa.bool_(): T.BooleanType(),
        pa.int64(): T.LongType(),
        pa.float64(): T.DoubleType(),
    },
    **{
        pa.date32(): T.DateType(),
        pa.timestamp("us"): T.TimestampNTZType(),
        pa.timestamp("us", "UTC"): T.TimestampType(),
    },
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
    start, line = (
        F.col("_metadata.file_block_start").alias("start"),
        F.col("_line").cast("binary").alias("line"),
    )
    lines = files.select(line, F.col("_metadata.file_path").alias("path"), start)
    head = b"".join(row[0] + b"\n" for row in lines.filter("start = 0").limit(400).collect())
    # Quoted line breaks, totals and UTF-16 can be read only by a task that has the whole file.
    text = F.decode("line", "ISO-8859-1")
    is_odd = (F.length(text) - F.length(F.replace(text, F.lit(given.get("quote", '"'))))) % 2 == 1
    needs_whole = F.count_if(is_odd | text.rlike(rf"^\W*{TOTAL}\W|\x00|^```")) > 0
    [(whole, foreign)] = lines.select(
        needs_whole, F.max(F.when(text.rlike(r"[^\x00-\x7f]"), F.col("line")))
    ).collect()
    if foreign and "encoding" not in given:
        given["encoding"] = find_encoding(bytes(foreign) if head.isascii() else head, name)
    layout = find_layout(head, roles or (), given, name)
    if len({column.casefold() for column in layout.names}) < len(layout.names):
        raise InputError(
            f"The header of {name} has names that differ only in letter case. Rename all but one."
        )
    if whole:
        numbered = lines.withColumn("position", F.monotonically_increasing_id()).repartitionByRange("path")
        lines = numbered.sortWithinPartitions("path", "start", "position").select(
            "line", "path", F.lit(0).alias("start")
        )
    keys = [key for key in files.columns[1:] if key not in layout.names]
    cells, needs = partial(_cells, layout, keys, whole), roles_of([*layout.names, *keys], roles)
    plan = Plan.of(
        _surveys(lines, cells, list(needs), given, name), needs, given, layout.dialect.sep, keep_text
    )
    schema = T.StructType([T.StructField(field.name, _TYPES[field.type]) for field in plan.schema])
    df = lines.mapInArrow(
        lambda some: (plan.batch(b, plan.schema.names) for b in cells(some, Counter())), schema
    )
    return plan.opened(SparkTable(df), layout.dialect)


def _cells(layout: Layout, keys: list[str], whole: bool, batches: Batches, skipped: Counter[str]) -> Batches:
    """A task has one or more pieces of files, each a run of lines."""

    def runs() -> Iterable[tuple[list[str], bytes]]:
        for lines, paths, starts in (batch.columns for batch in batches):
            pieces = pc.run_end_encode(
                pc.binary_join_element_wise(starts.cast("string"), paths.cast("string"), " ")
            )
            grouped = pa.ListArray.from_arrays([0, *pieces.run_ends.to_pylist()], lines.cast("binary"))
            for piece, data in zip(
                pieces.values.to_pylist(), pc.binary_join(grouped, b"\n").to_pylist(), strict=True
            ):
                yield piece.split(" ", 1), data

    for (start, path), run in groupby(runs(), lambda pair: pair[0]):
        chunks = (b"\n" * (i > 0) + data for i, (_, data) in enumerate(run))
        yield from split(chunks, layout, unquote(path), keys, skipped, top=start == "0", end=whole)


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
    names, positions = (
        df.columns,
        [f"c{i}" for i in range(len(df.columns))],
    )  # Spark 3 stumbles on dots in names.
    if not (needs := typed_in_json([name for name, kind in df.dtypes if kind == "string"], roles)):
        return df

    def cells(batches: Batches, _: object = None) -> Batches:
        return (pa.record_batch(batch.columns, names) for batch in batches)

    plan = Plan.of(_surveys(df.toDF(*positions), cells, list(needs), {}, ""), needs, {})
    fields = [
        T.StructField(f.name, _TYPES[plan.readings[f.name].type]) if f.name in needs else f for f in df.schema
    ]
    return df.toDF(*positions).mapInArrow(
        lambda some: (plan.batch(b, names) for b in cells(some)), T.StructType(fields)
    )
