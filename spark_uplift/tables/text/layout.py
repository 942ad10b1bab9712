"""Where a CSV file's table starts and what its columns are called, as its first rows show.

The header is the row that has the names which the command asks for. The sniffers of DuckDB and Python know no such
names: they take a ragged row for the header, or the whole file for one column.
"""

import codecs
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import islice

import pyarrow as pa

from spark_uplift.errors import InputError
from spark_uplift.tables.text.dialect import Dialect, Row, Samples, find_encodings
from spark_uplift.tables.text.formulas import unguarded


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    options: Mapping[str, str]
    encodings: Mapping[str, str]  # Those that were found, by file.
    names: list[str]  # One for each field of a row.
    heading: list[str]  # The header's cells, trimmed. Empty where there is no header.
    n_above: int  # The rows above the first of the data.
    is_numbered: bool  # Whether the rows start with a whole number.

    @property
    def may_have_totals(self) -> bool:
        return self.options.get("totalsrow", "true").lower() == "true"


def find_layout(
    name: str, head: bytes, samples: Samples, wanted: Collection[str], options: Mapping[str, str]
) -> Layout:
    """The file `name` starts with `head`."""
    encodings = {} if "encoding" in options else find_encodings(samples)
    base = Dialect(encoding=encodings.get(name, "utf-8"), bom=head.startswith(codecs.BOM_UTF8))
    base = base.with_options(options)
    text = head.decode(base.encoding, "replace").removeprefix("\ufeff").replace(base.line_end, "\n")
    if text.count("\0") > len(text) / 4:
        raise InputError(
            f"{name} is not UTF-8 text. Name its encoding, as in --input-options encoding=UTF-16LE."
        )
    folded, seps = {column.casefold() for column in wanted}, [base.sep] if "sep" in options else ",;\t|"
    trials = [_trial(text, replace(base, sep=sep), folded) for sep in seps]
    _, dialect, rows, start = max(trials, key=lambda trial: trial[0])
    if not any(line.strip() for line, _ in rows):
        raise InputError(f"{name} is empty.")
    if title := "".join(line for line, _ in rows[:start]).strip(f"{dialect.sep} \r\n"):
        warnings.warn(
            f"The header of {name} is below the title {title[:60]!r}, which was skipped.", stacklevel=2
        )
    (top, cells), n_above = rows[start], start + dialect.header
    heading, first = [cell.strip() for cell in cells if dialect.header], rows[: n_above + 1][-1][0]
    body = [row for _, row in rows[n_above:] if "".join(row).strip()]
    # R quotes its row names, which count the rows unless they were set.
    from_r = bool(re.match(r'"\d+"', first)) and len({row[0] for row in body}) == len(body)
    has_row_names = options.get("rownames", str(from_r)).lower() == "true"
    names = _names(heading or [""] * len(cells), body, name, has_row_names=has_row_names)
    dialect = replace(
        dialect,
        line_end=base.line_end if "linesep" in options else top[len(top.rstrip("\r\n")) :] or "\n",
        spaced=0 < len(names) - 1 <= top.count(dialect.sep + " ") == top.count(dialect.sep),
        quote_all=all(re.fullmatch(r'(?:"[^"]*"[,;\t|]?)+(?:"[^"]*)?\s*', line) for line in (top, first)),
        from_tsv=dialect.sep == "\t" and ".csv" not in name.lower(),
        unnamed=tuple(c for c in names if heading and re.fullmatch(r"_c\d+", c) and c not in heading),
    )
    is_numbered = sum(row[0].isdigit() for row in body) >= max(len(body) / 2, 1)
    return Layout(dialect, options, encodings, names, heading, n_above, is_numbered)


def _trial(text: str, dialect: Dialect, wanted: set[str]) -> tuple[tuple[int, ...], Dialect, list[Row], int]:
    """How well a dialect fits, the first rows in it, and the position of the header among them."""
    rows = list(islice(dialect.rows(io.StringIO(text, newline=""), strict=False), 200)) or [("", [])]
    widths = [len(row) for _, row in rows]
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in rows]
    found = [len({cell.strip().casefold() for cell in row} & wanted) * dialect.header for _, row in rows]
    if max(found) > 1:  # One name proves little, as "treatment" is often a value too.
        start = found.index(max(found))
    else:  # A title fills less than half of the table's width, or stands alone above a wanted name.
        least = max(filled) / 2 if dialect.header else min(max(filled), 1)
        is_alone = [width == 1 < max(widths) and any(found[i + 1 :]) for i, width in enumerate(widths)]
        start = next((i for i, n in enumerate(filled) if n >= least and not is_alone[i]), 0)
    n_fitting = sum(width - widths[start] in (0, 1) for width in widths[start:]) * (widths[start] > 1)
    return (found[start], n_fitting, -start, widths[start]), dialect, rows, start


def _names(heading: list[str], rows: list[list[str]], name: str, *, has_row_names: bool) -> list[str]:
    """`has_row_names` is whether an extra field can be trusted to be the first."""
    names = [cell or f"_c{i}" for i, cell in enumerate(unguarded(pa.array(heading)).to_pylist())]
    longer = [row for row in rows if len(row) == len(names) + 1]
    if len(longer) > len(rows) / 2:
        if not any(row[-1].strip() for row in longer):
            names.append(f"_c{len(names)}")  # Each row ends with a separator.
        elif has_row_names:
            warnings.warn(
                f"The header of {name} is one field short: the first is taken as R's row name.", stacklevel=2
            )
            names.insert(0, "row_name")
        else:
            raise InputError(
                f"The header of {name} is one field shorter than its rows. If they start with row names, add "
                "--input-options rowNames=true. Otherwise mend the header, or quote values with separators."
            )
    if repeated := [column for column, count in Counter(names).items() if count > 1]:
        raise InputError(f"The header of {name} has {repeated[0]!r} more than once. Rename all but one.")
    return names
