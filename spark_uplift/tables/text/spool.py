"""Local text files, read once into a private store that every later pass streams from."""

import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

import pyarrow as pa

from spark_uplift.errors import InputError
from spark_uplift.numerics.threads import in_parallel
from spark_uplift.tables.arrow.table import ArrowTable
from spark_uplift.tables.text.dialect import find_encoding, find_layout
from spark_uplift.tables.text.looks import Survey, all_merged, survey
from spark_uplift.tables.text.readings import Opened, Plan, Roles, roles_of
from spark_uplift.tables.text.splitter import note_skipped, split

Chunks = Callable[[str], Iterator[bytes]]  # From a file's name to its bytes.
_CHUNK_BYTES, _MOST_BYTES_IN_MEMORY = 1 << 23, 1 << 27


def chunks_of(file: str) -> Iterator[bytes]:
    codec = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}.get(file.lower().rpartition(".")[2])
    try:
        with pa.input_stream(pa.OSFile(file), compression=codec) as stream:
            yield from iter(partial(stream.read, _CHUNK_BYTES), b"")
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error}") from error


def read_csv_files(
    files: Sequence[str],
    keys: list[str],
    roles: Roles | None,
    options: dict[str, str],
    keep_text: bool,
    chunks: Chunks = chunks_of,
) -> Opened:
    """`keys` are the columns whose values are in the folders' names."""
    name = next((file for file in files if any(islice(chunks(file), 1))), files[0])
    if "encoding" not in options and (
        foreign := next((c for f in files for c in chunks(f) if not c.isascii()), None)
    ):
        lines = (line for line in foreign.split(b"\n") if not line.isascii() or b"\0" in line)
        options = options | {"encoding": find_encoding(b"\n".join(islice(lines, 200))[: 1 << 20], name)}
    layout, skipped = find_layout(next(chunks(name), b""), roles or (), options, name), Counter[str]()
    keys = [key for key in keys if key not in layout.names]
    needs = roles_of([*layout.names, *keys], roles)
    batches = (batch for file in files for batch in split(chunks(file), layout, file, keys, skipped))
    schema = pa.schema(dict.fromkeys(needs, pa.string()))
    table, plan = spooled(schema, batches, needs, options, layout.dialect.sep, keep_text)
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
        return batch, {name: survey(batch[name], options) for name in needs}

    store = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
    surveys, spans = {name: Survey() for name in needs}, []
    for batch, found in in_parallel(surveyed, batches):
        surveys = all_merged(surveys, found)
        alone = (pa.record_batch([column], [""]).serialize() for column in batch.columns)
        spans.append(
            {name: (store.tell(), store.write(data)) for name, data in zip(schema.names, alone, strict=True)}
        )
    plan, lock = Plan.of(surveys, needs, options, sep, keep_text), threading.Lock()

    def typed(names: list[str], span: dict[str, tuple[int, int]]) -> pa.RecordBatch:
        cells = {}
        for name in {plan.sources.get(name, name) for name in names}:
            with lock:
                store.seek(span[name][0])
                data = store.read(span[name][1])
            cells[name] = pa.ipc.read_record_batch(data, pa.schema({"": schema.field(name).type}))[0]
        return plan.batch(cells, names)

    weakref.finalize(plan, store.close)
    types = {field.name: field.type for field in (*schema, *plan.schema)}
    return ArrowTable.of_batches(
        pa.schema(types), lambda names: in_parallel(partial(typed, names), iter(spans))
    ), plan
