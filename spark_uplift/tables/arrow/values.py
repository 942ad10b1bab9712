"""Working out expressions on Arrow columns."""

import ast
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_uplift.numerics.jit import kernel
from spark_uplift.tables import expressions as e
from spark_uplift.tables.arrow.xxhash import SEED, fold

_NUMBERS = pa.list_(pa.float64())
_PLAIN = (pa.float64(), pa.int64(), pa.string())
_ENCODED_TEXT = pa.dictionary(pa.int32(), pa.string())


def kind_of(data_type: pa.DataType) -> str:
    """As Spark would see the same column in a Parquet file."""
    types = pa.types
    if types.is_dictionary(data_type):
        return kind_of(data_type.value_type)
    if types.is_decimal(data_type):
        return "integer" if data_type.scale == 0 and data_type.precision <= 18 else "number"
    if types.is_list(data_type) or types.is_large_list(data_type) or types.is_fixed_size_list(data_type):
        return "array" if kind_of(data_type.value_type) in ("number", "integer", "boolean") else "other"
    tests = {
        "number": types.is_floating(data_type) or data_type == pa.uint64(),
        "integer": types.is_integer(data_type),
        "boolean": types.is_boolean(data_type),
        "string": str(data_type) in ("string", "large_string", "string_view"),
        "date": types.is_date(data_type),
        "timestamp": types.is_timestamp(data_type),
        "map": types.is_map(data_type) or types.is_struct(data_type),
        "null": types.is_null(data_type),
    }
    return next((kind for kind, holds in tests.items() if holds), "other")


def decoded(values: pa.Array) -> pa.Array:
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def filled(values: pa.Array, instead: Any) -> np.ndarray:
    """With `instead` for each null. Arrow would copy the values even if there were none."""
    return (values.fill_null(instead) if values.null_count else values).to_numpy()


def _plain(values: pa.Array) -> pa.Array:
    if (values := decoded(values)).type in _PLAIN:
        return values
    kind = kind_of(values.type)
    if pa.types.is_decimal(values.type):  # Arrow's direct cast is not correctly rounded, and Spark's is.
        values = values.cast(pa.string())
    elif kind == "date":
        values = values.cast(pa.date32()).cast(pa.int32())
    elif kind == "timestamp":
        values = values.cast(pa.timestamp("us", values.type.tz), safe=False)
    wanted = {"number": pa.float64(), "null": pa.float64(), "string": pa.string(), "array": _NUMBERS}
    return values.cast(wanted.get(kind, pa.int64()), safe=False)


def _number(values: pa.Array) -> pa.Array:
    return values if values.type == _PLAIN[0] else _plain(values).cast(pa.float64(), safe=False)


def _map_entry(maps: pa.MapArray, key: str) -> pa.Array:
    """Arrow's map_lookup takes half a microsecond a row."""
    ends = maps.offsets.to_numpy()
    is_key = pc.equal(maps.keys[ends[0] : ends[-1]], pa.scalar(key).cast(maps.type.key_type))
    found = np.append(np.flatnonzero(is_key.to_numpy(zero_copy_only=False)) + ends[0], ends[-1])
    firsts = found[np.searchsorted(found, ends[:-1])]
    absent = (firsts >= ends[1:]) | maps.is_null().to_numpy(zero_copy_only=False)
    return maps.items.take(pa.array(firsts, mask=absent))


def _entry(values: pa.Array, key: str) -> pa.Array:
    kind = values.type
    if pa.types.is_map(kind):
        return _number(_map_entry(values, key))
    if pa.types.is_struct(kind):
        found = kind.get_field_index(key)
        return pa.nulls(len(values), pa.float64()) if found < 0 else _number(values.flatten()[found])
    # JSON text, whose writers differ in whether they escape what is not ASCII, or a dict as pandas writes one.
    spellings = "|".join(
        rf"\Q{text}\E" for text in (json.dumps(key), json.dumps(key, ensure_ascii=False), repr(key))
    )
    pattern = rf"[{{,]\s*(?:{spellings})\s*:\s*(?P<number>-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)\s*[,}}]"
    return pc.extract_regex(_plain(values).cast(pa.string()), pattern).flatten()[0].cast(pa.float64())


def _parsed(text: str) -> Any:
    return ast.literal_eval(text) if text.startswith("{'") else json.loads(text)


def keys_of(value: Any) -> list[str]:
    """Of one value of a column that `Entry` reads."""
    try:
        return sorted(map(str, dict(_parsed(value) if isinstance(value, str) else value)))
    except (ValueError, TypeError, SyntaxError):
        return []


@kernel
def _round_up(values: np.ndarray, scale: float, nudge: float, first: int, last: int, codes: Any) -> None:
    for i in range(len(values)):
        steps = min(max(values[i] * scale - nudge, first), last + 1)
        codes[i] = np.int64(np.ceil(steps)) - (first - 1) if values[i] == values[i] else 0


def _grid(grid: e.Grid, values: pa.Array) -> pa.Array:
    if grid.scale is None:
        clipped = pc.min_element_wise(values, grid.last + 1, skip_nulls=False)
        clipped = pc.max_element_wise(clipped, grid.first, skip_nulls=False)
        return pc.subtract(clipped, grid.first - 1).fill_null(0)
    codes = np.empty(len(values), np.int64)
    _round_up(filled(values, np.nan), grid.scale, grid.NUDGE, grid.first, grid.last, codes)
    return pa.array(codes)


def as_keys(values: pa.Array) -> pa.Array:
    """With one zero, and null for NaN, so that Arrow groups them as Spark would."""
    if not pa.types.is_floating(values.type):
        return values
    return pa.array(values.to_numpy(zero_copy_only=False) + 0.0, from_pandas=True)


def evaluate(read: e.Expression, columns: Mapping[str, pa.Array], n_rows: int) -> pa.Array:
    match read:
        case e.Plain(name, encoded=True) if columns[name].type == _ENCODED_TEXT:
            return columns[name]
        case e.Plain(name, most):
            return pc.utf8_slice_codeunits(_plain(columns[name]), 0, most) if most else _plain(columns[name])
        case e.Number(name):
            return _number(columns[name])
        case e.Stored(name):
            return columns[name]
        case e.Entry(name, key):
            return _entry(columns[name], key)
        case e.Length(name):
            return pc.list_value_length(columns[name])
        case e.IsNull(name):
            return columns[name].is_null()
        case e.Position(name) if columns[name].type == _ENCODED_TEXT:
            texts = columns[name].dictionary
            return evaluate(read, {name: texts}, len(texts)).take(columns[name].indices).fill_null(-1)
        case e.Position(name, listed):
            values = as_keys(_plain(columns[name]))
            return pa.array(filled(pc.index_in(values, pa.array(listed, values.type)), -1).astype(np.int64))
        case e.Grid(of):
            return _grid(read, evaluate(of, columns, n_rows))
        case e.Flag(of):
            numbers = evaluate(of, columns, n_rows).to_numpy(zero_copy_only=False)
            return pa.array(((numbers != 0) * (np.uint8(1) + (numbers != 1))).astype(np.int64))
        case e.Hash(parts):
            hashes = np.full(n_rows, SEED, np.uint64)
            for part in parts:
                constant = isinstance(part, str | int)
                values = pa.repeat(part, n_rows) if constant else evaluate(part, columns, n_rows)  # type: ignore[arg-type]
                hashes = fold(hashes, values, skip_nan=not isinstance(part, e.Stored))
            return pa.array(hashes.view(np.int64))
        case e.Drawn(of, share, times):
            tickets = evaluate(of, columns, n_rows).to_numpy() & (e.TICKETS - 1)
            factor = 1.0 if times is None else evaluate(times, columns, n_rows).to_numpy()
            return pa.array(tickets < factor * float(int(share * e.TICKETS)))


def columns_in(read: Any) -> Iterator[str]:
    """The names that an expression reads."""
    if hasattr(read, "name"):
        yield read.name
    elif isinstance(read, e.Expression):
        for part in getattr(read, "parts", None) or vars(read).values():
            yield from columns_in(part)
