"""Local text files, read once into a private store that every later pass streams from."""

import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import IO

import pyarrow as pa

from spark_uplift.errors import InputError
from spark_uplift.numerics.threads import in_parallel
from spark_uplift.tables.arrow.table import ArrowTable
from spark_uplift.tables.text.layout import find_layout
from spark_uplift.tables.text.looks import Survey, all_merged, survey
from spark_uplift.tables.text.readings import Opened, Plan, Roles, roles_of
from spark_uplift.tables.text.splitter import note_skipped, split

_SAMPLE_BYTES, _MOST_BYTES_IN_MEMORY = 1 << 21, 1 << 27


@contextmanager
def unpacked(file: str) -> Iterator[IO[bytes]]:
    codec = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}.get(file.lower().rpartition(".")[2])
    try:
        with pa.input_stream(pa.OSFile(file), compression=codec) as stream:
            yield stream
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error}") from error


def read_csv_files(
    files: Sequence[str],
    keys: list[str],
    roles: Roles | None,
    options: Mapping[str, str],
    keep_text: bool,
    opener: Callable[[str], AbstractContextManager[IO[bytes]]] = unpacked,
) -> Opened:
    """`keys` are the columns whose values are in the folders' names."""

    def first(file: str, fits: Callable[[bytes], object]) -> bytes:
        with opener(file) as stream:
            chunk = next(filter(fits, iter(partial(stream.read, _SAMPLE_BYTES), b"")), b"")
        return (
            chunk if len(chunk) < _SAMPLE_BYTES else chunk.rstrip(bytes(range(128, 256)))
        )  # Not half a letter.

    def batches() -> Iterator[pa.RecordBatch]:
        for file in files:
            with opener(file) as stream:
                yield from split(stream, layout, file, keys, skipped)

    name = next((file for file in files if first(file, bytes.strip)), files[0])
    samples = ((file, first(file, lambda chunk: not chunk.isascii())) for file in files)
    layout, skipped = find_layout(name, first(name, len), samples, roles or (), options), Counter[str]()
    keys = [key for key in keys if key not in layout.names]
    needs = roles_of([*layout.names, *keys], roles)
    schema = pa.schema(dict.fromkeys(needs, pa.string()))
    table, plan = spooled(schema, batches(), needs, options, layout.dialect.sep, keep_text)
    note_skipped(skipped, name)
    return plan.opened(table, layout.dialect)


def spooled(
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    needs: Mapping[str, str | None],
    options: Mapping[str, str],
    sep: str = ",",
    keep_text: bool = False,
) -> tuple[ArrowTable, Plan]:
    """The batches, with the text columns in `needs` typed. The store has no name, so it ends with the process."""

    def surveyed(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, dict[str, Survey]]:
        return batch, {name: survey(batch[name], options) for name, role in needs.items() if role != "string"}

    def read(names: list[str]) -> Iterator[pa.RecordBatch]:
        fields = sorted({schema.get_field_index(plan.sources.get(name, name)) for name in names})
        file = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(included_fields=fields))
        return in_parallel(
            partial(plan.batch, names=names), map(file.get_batch, range(file.num_record_batches))
        )

    store, surveys = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY), {name: Survey() for name in needs}  # noqa: SIM115
    weakref.finalize(read, store.close)
    with pa.ipc.new_file(store, schema) as writer:
        for batch, found in in_parallel(surveyed, batches):
            surveys = all_merged(surveys, found)
            writer.write_batch(batch)
    plan, source = Plan.of(surveys, needs, options, sep, keep_text), pa.PythonFile(store, "r")
    return ArrowTable.of_batches(pa.schema({f.name: f.type for f in (*schema, *plan.schema)}), read), plan
