"""From the bytes of a CSV file to batches of text cells, in order. An empty cell is null."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from spark_uplift.errors import InputError
from spark_uplift.tables.text.dialect import Row
from spark_uplift.tables.text.formulas import unguarded
from spark_uplift.tables.text.layout import Layout

_TOTAL = (
    r"(?i:(?:grand |sub)?totals?|total g[eé]n[eé]ral|sum|summe|gesamt(?:summe|ergebnis)?|totaal|totale"
    r"|somme|suma|summa|итого|合計|合计|总计):?"
)
BLOCK_BYTES = 1 << 23
_TOTALS_NOTE = "hold totals, such as {!r} (add --input-options totalsRow=false to keep them),"


def split(
    stream: IO[bytes], layout: Layout, name: str, keys: list[str], skipped: Counter[str], *, top: bool = True
) -> Iterator[pa.RecordBatch]:
    """`stream` is whole rows, perhaps not from the `top` of the file.

    `keys` are the columns whose values are in the folders' names. `skipped` counts the rows that are not data.
    """
    encoding = layout.options.get("encoding") or layout.encodings.get(name, "utf-8")
    shared, held = [pa.scalar(folder_values(name).get(key), pa.string()) for key in keys], None

    def batch(cells: pa.Table) -> pa.RecordBatch:
        columns = [unguarded(column.combine_chunks()) for column in cells.columns]
        return pa.record_batch([*columns, *(pa.repeat(v, len(cells)) for v in shared)], layout.names + keys)

    try:
        for cells in _blocks(io.TextIOWrapper(stream, encoding, newline=""), layout, name, skipped, top):
            if len(cells := _without_fillers(cells, layout, skipped)):
                if held:
                    yield batch(held)
                held = cells
    except UnicodeError as error:
        raise InputError(
            f"{name} is not {encoding} text throughout ({error}). Name its encoding, as in "
            "--input-options encoding=windows-1252."
        ) from None
    if held:
        last, above = [column[-1].as_py() for column in held.columns], held[:-1]
        yield batch(above if _skips_totals(last, layout, skipped, above) else held)


def folder_values(path: str) -> dict[str, str]:
    """Such as the day in data/day=2024-01-31/part.csv."""
    pairs = re.findall(r"([^/\\=]+)=([^/\\]*)[/\\]", path)
    return {unquote(key): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


def note_skipped(skipped: Counter[str], name: str) -> None:
    for why, n_rows in skipped.items():
        warnings.warn(f"Rows of {name} that {why} were skipped: {n_rows:,}.", stacklevel=2)


def _blocks(file: IO[str], layout: Layout, name: str, skipped: Counter[str], top: bool) -> Iterator[pa.Table]:
    dialect, names = layout.dialect, layout.names
    while text := file.read(BLOCK_BYTES * min(1 + len(names) // 128, 8)) + file.readline():
        if dialect.line_end.strip("\r\n"):
            text = text.replace(dialect.line_end, "\n")
        if top:
            lines, top = io.StringIO(text.removeprefix("\ufeff"), newline=""), False
            above = list(islice(dialect.rows(lines, file, strict=False), layout.n_above))
            if (
                text.strip()
                and above
                and layout.heading
                and [cell.strip() for cell in above[-1][1]] != layout.heading
            ):
                raise InputError(f"The input's files do not all have the same header: see {name}.")
            text = lines.read()
        if (cells := _by_arrow(text, layout)) is None:
            rows = [
                _fitted(row, layout, skipped) for row in dialect.rows(io.StringIO(text, newline=""), file)
            ]
            columns = list(zip(*filter(None, rows), strict=True)) or [()] * len(names)
            cells = pa.table(
                [pa.array([c or None for c in column], pa.string()) for column in columns], names
            )
        yield cells


def _by_arrow(text: str, layout: Layout) -> pa.Table | None:
    """None for text that Arrow would misread: it lets a quote that is not closed swallow the rows below."""
    dialect, data = layout.dialect, (text + "\n").encode()
    q, ends = re.escape(dialect.quote), re.escape(dialect.sep) + r"\r\n"
    has_plain_marks = len(dialect.sep) == 1 and (dialect.sep + dialect.quote).isascii() and not dialect.spaced
    if not has_plain_marks or any(mark in text for mark in dialect.escape + dialect.comment):
        return None
    if dialect.quote and dialect.quote in text:
        field = f"{q}(?:[^{q}]|{q}{q})*{q}| *(?:[^ {q}{ends}][^{ends}]*)?"
        if not pc.match_substring_regex(pa.scalar(data), f"^(?:(?:{field})[{ends}])*$").as_py():
            return None
    types = dict.fromkeys(layout.names, pa.string())
    with suppress(pa.ArrowInvalid):  # Some row has another width.
        return csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=layout.names, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(
                delimiter=dialect.sep, quote_char=dialect.quote or False, newlines_in_values=True
            ),
            csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True),
        )
    return None


def _fitted(row: Row, layout: Layout, skipped: Counter[str]) -> list[str] | None:
    """The cells, as many as the columns. None for a blank line, a code fence or a short row of totals."""
    (line, cells), width = row, len(layout.names)
    if line.strip(" \r\n") in ("", "```") or (len(cells) != width and _skips_totals(cells, layout, skipped)):
        return None
    if len(cells) != width and layout.options.get("mode", "").upper() != "PERMISSIVE":
        trimmed = [cell.strip() for cell in cells]
        if any(trimmed) and trimmed != layout.heading:
            raise InputError(
                f"The row {line.strip()[:80]!r} does not have the header's {width} fields. Mend or remove it, or "
                "set sep, quote or escape with --input-options. mode=PERMISSIVE pads or cuts such rows."
            )
    return (cells + [""] * (width - len(cells)))[:width]


def _skips_totals(cells: list[str], layout: Layout, skipped: Counter[str], above: pa.Table = None) -> bool:
    """Totals are a label such as Total, which no row `above` has, and then only numbers."""
    filled = {i: cell.strip() for i, cell in enumerate(cells) if cell and cell.strip()}
    label, *others = filled.values() or [""]
    fits = re.fullmatch(_TOTAL, label) and others and all(re.search(r"\d|^-+$", cell) for cell in others)
    if not (fits and layout.may_have_totals) or (above and label in above[min(filled)].to_pylist()):
        return False
    skipped[_TOTALS_NOTE.format(label)] += 1
    return True


def _without_fillers(cells: pa.Table, layout: Layout, skipped: Counter[str]) -> pa.Table:
    fillers = {"have no value in any column": ["-*"] * cells.num_columns}
    if len(layout.heading) > 1:
        fillers["repeat the header"] = [rf"\Q{heading}\E" for heading in layout.heading]
    if layout.is_numbered and layout.may_have_totals and len(layout.names) > 1:  # Here no word is a name.
        fillers[_TOTALS_NOTE.format("Total")] = [f"(?:{_TOTAL}|(?i:average|mean))(?: .*)?"]
        fillers["hold only a remark"] = [r"\pL.* .*", *[""] * (cells.num_columns - 1)]
    for why, patterns in fillers.items():
        is_filler = pa.scalar(True)
        for column, pattern in zip(cells.columns, patterns, strict=False):
            fits = pc.match_substring_regex(column.fill_null(""), f"^\ufeff? *{pattern} *$")
            if not pc.any(is_filler := pc.and_(is_filler, fits)).as_py():  # The first column settles most.
                break
        else:
            skipped[why] += pc.sum(is_filler).as_py()
            cells = cells.filter(pc.invert(is_filler))
    return cells
