"""From the bytes of a CSV file to batches of text cells, in order. An empty cell is null."""

import codecs
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from spark_uplift.errors import InputError
from spark_uplift.tables.text.dialect import Layout
from spark_uplift.tables.text.formulas import unguarded

TOTAL = r"(?i)(?:grand )?(?:totals?|sum|summe|gesamt(?:summe|ergebnis)?|totaal|totale|somme|suma|summa):?"
_LONGEST_ROW = 1 << 26


def split(
    chunks: Iterable[bytes],
    layout: Layout,
    name: str,
    keys: list[str],
    skipped: Counter[str],
    *,
    top: bool = True,
    end: bool = True,
) -> Iterator[pa.RecordBatch]:
    """`chunks` are whole rows in all, which may lack the file's `top` or `end`. `skipped` counts the others."""
    blocks = _blocks(chunks, layout, name)
    block = next(blocks, "")
    if top and block and layout.n_above:
        *_, (heading, stop) = islice(layout.dialect.rows(block), layout.n_above)
        if layout.heading and [cell.strip() for cell in heading] != layout.heading:
            raise InputError(f"The input's files do not all have the same header: see {name}.")
        block = block[stop:]
    for following in chain(blocks, [""]):
        if end and not following:
            block = _without_footer(block, layout, skipped)
        if block:
            cells = _without_fillers(_cells(block, layout), layout, skipped)
            shared = [
                pa.repeat(pa.scalar(folder_values(name).get(key), pa.string()), len(cells)) for key in keys
            ]
            columns = [unguarded(column.combine_chunks()) for column in cells.columns]
            yield pa.record_batch([*columns, *shared], [*layout.names, *keys])
        block = following


def folder_values(path: str) -> dict[str, str]:
    """Such as the day in data/day=2024-01-31/part.csv."""
    pairs = re.findall(r"([^/\\=]+)=([^/\\]*)[/\\]", path)
    return {unquote(key): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


def note_skipped(skipped: Counter[str], name: str) -> None:
    for why, n_rows in skipped.items():
        warnings.warn(f"Rows of {name} that {why} were skipped: {n_rows:,}.", stacklevel=2)


def _blocks(chunks: Iterable[bytes], layout: Layout, name: str) -> Iterator[str]:
    """Text, cut between rows. Parsers let a quote that is not closed swallow rows, so quotes are checked here."""
    dialect, comment = layout.dialect, re.escape(layout.options.get("comment", ""))
    sep, quote, escape = map(re.escape, (dialect.sep, dialect.quote, dialect.escape))
    opens = rf"(?:(?<![^\r\n])|(?<={sep}){' *' * dialect.spaced}){quote}"
    quoted = rf"{opens}(?:[^{quote}{escape}]++|{quote}{quote}|{escape or '(?!)'}.)*+{quote} *(?={sep}|[\r\n])"
    # Spaces are taken one at a time, as one may start a quoted value.
    plain = rf"(?!{opens})(?:[^{quote}\r\n{' ' * dialect.spaced}]++|[^\r\n])"
    fields = rf"(?:{quoted}|{plain})*+" if quote else r"[^\r\n]*+"
    row = rf"(?s:(?:{comment or '(?!)'}[^\r\n]*+|{fields})(?:\r\n?+|\n))"
    decoder, rest = codecs.getincrementaldecoder(dialect.encoding)(), ""
    for chunk in chain(chunks, [None]):
        try:
            rest += decoder.decode(b"\n" if chunk is None else chunk) + "\n" * (chunk is None)
        except UnicodeError as error:
            raise InputError(
                f"{name} is not {dialect.encoding} text throughout ({error}). Name its encoding, as in "
                "--input-options encoding=windows-1252."
            ) from None
        rest = rest.removeprefix("\ufeff").replace(layout.options.get("linesep") or "\n", "\n")
        stop = (
            re.match(f"{row}*+", rest).end()  # type: ignore[union-attr]
            if dialect.quote in rest
            else rest.rfind("\n") + 1 or rest.rfind("\r") + 1
        )
        block, rest = rest[:stop], rest[stop:]
        if comment:
            block = "".join(text for text in re.findall(row, block) if not re.match(comment, text))
        if rest and (chunk is None or len(rest) > _LONGEST_ROW):
            raise InputError(
                f"A quote in the row {rest.lstrip()[:80]!r} is not closed at the end of a value, so rows or text "
                "would be lost. Mend it, or add --input-options quote= if quotes in this file are plain text, "
                r"or escape='\' if it writes them as \"."
            )
        if block.strip():
            yield block


def _without_footer(block: str, layout: Layout, skipped: Counter[str]) -> str:
    """Without a closing code fence, and a last row of numbers that has a label such as Total."""
    block = block.removesuffix("```" + block[len(block.rstrip()) :])
    body = block.rstrip(f"{layout.dialect.sep} \r\n")
    start = max(body.rfind("\n"), body.rfind("\r")) + 1
    label, *others = [
        c.strip() for row, _ in layout.dialect.rows(body[start:]) for c in row if c.strip()
    ] or [""]
    is_total = re.fullmatch(TOTAL, label) and others and all(re.search(r"\d", cell) for cell in others)
    is_level = is_total and re.search(rf'(?m)(^|{re.escape(layout.dialect.sep)})"?{label}"?\W', block[:start])
    if not is_total or is_level or layout.options.get("totalsrow", "true").lower() != "true":
        return block
    mend = "(add --input-options totalsRow=false to keep it)"
    skipped[f"hold totals, such as {body[start:][:60]!r} {mend}"] += 1
    return block[:start]


def _cells(block: str, layout: Layout) -> pa.Table:
    dialect, names, data = layout.dialect, layout.names, block.encode()
    if len(dialect.sep.encode()) == 1 and not dialect.spaced:
        try:
            return csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
                csv.ParseOptions(
                    delimiter=dialect.sep,
                    quote_char=dialect.quote or False,
                    escape_char=dialect.escape or False,
                    newlines_in_values=True,
                ),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
                ),
            )
        except pa.ArrowInvalid:
            pass  # Some row has another width.
    rows = [row for row, _ in dialect.rows(block) if row[1:] or "".join(row).strip()]
    for row in rows if layout.options.get("mode", "").upper() != "PERMISSIVE" else ():
        if (
            len(row) != len(names)
            and "".join(row).strip()
            and [cell.strip() for cell in row] != layout.heading
        ):
            raise InputError(
                f"The row {dialect.sep.join(row)[:80]!r} does not have the header's {len(names)} fields. Mend or "
                "remove it, or set sep, quote or escape with --input-options. mode=PERMISSIVE pads or cuts such rows."
            )
    columns = ([row[i] or None if i < len(row) else None for row in rows] for i in range(len(names)))
    return pa.table([pa.array(column, pa.string()) for column in columns], names)


def _without_fillers(cells: pa.Table, layout: Layout, skipped: Counter[str]) -> pa.Table:
    fillers = {"have no value in any column": ["-*"] * cells.num_columns}
    if len(layout.heading) > 1:
        fillers["repeat the header"] = [rf"\Q{heading}\E" for heading in layout.heading]
    for why, patterns in fillers.items():
        is_filler = pa.scalar(True)
        for column, pattern in zip(cells.columns, patterns, strict=False):
            is_filler = pc.and_(
                is_filler, pc.match_substring_regex(column.fill_null(""), f"^\ufeff? *{pattern} *$")
            )
            if not pc.any(is_filler).as_py():  # The first column settles most batches.
                break
        else:
            skipped[why] += pc.sum(is_filler).as_py()
            cells = cells.filter(pc.invert(is_filler))
    return cells
