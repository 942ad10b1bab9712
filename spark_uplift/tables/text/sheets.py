"""Spreadsheets, as the CSV text that holds the same values."""

import csv
import io
import re
import warnings
from collections.abc import Mapping
from functools import cache
from itertools import chain
from typing import Any

from spark_uplift.errors import InputError, suggestion
from spark_uplift.tables.text.readings import Opened, Roles
from spark_uplift.tables.text.spool import read_csv_files

_DOUBTFUL = re.compile(r"^\D*[1-9]\d{0,2}[.,]\d{3}\D*$")


def read_sheets(
    files: list[str], keys: list[str], roles: Roles | None, options: Mapping[str, str], keep_text: bool
) -> Opened:
    rows_of = cache(lambda file: _rows(file, options.get("sheet"), set(roles or ())))
    given = {**options, "sep": ",", "quote": '"', "escape": "", "encoding": "utf-8"}
    cells = (cell for file in files for row in rows_of(file) for cell in row if isinstance(cell, str))
    # 2.500 is in doubt only where it is text. Beside such text, a number gets a fourth decimal to say so.
    if not (in_doubt := any(map(_DOUBTFUL.search, cells))):
        given |= {"decimal": ".", "thousands": ""}

    def shown(cell: object) -> object:
        if isinstance(cell, float) and cell.is_integer():  # A sheet holds every number as a double.
            return int(cell)
        return f"{cell}0" if in_doubt and isinstance(cell, float) and _DOUBTFUL.search(str(cell)) else cell

    @cache
    def text_of(file: str) -> bytes:
        csv.writer(text := io.StringIO()).writerows(map(shown, row) for row in rows_of(file))
        return text.getvalue().encode()

    opened = read_csv_files(files, keys, roles, given, keep_text, lambda file: io.BytesIO(text_of(file)))
    return Opened(opened.table, None, opened.texts)


def _rows(file: str, sheet: str | None, wanted: set[str]) -> list[list[Any]]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    def rows_in(name: str, most: int | None = None) -> list[list[Any]]:
        return book.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=most)

    try:
        with CalamineWorkbook.from_path(file) as book:
            if sheet is None:
                shown = [one.name for one in book.sheets_metadata if one.visible == SheetVisibleEnum.Visible]
                tops = {name: rows_in(name, 200) for name in shown or book.sheet_names}
                sheet = max(tops, key=lambda name: len(wanted.intersection(chain(*tops[name]))))
                if len(tops) > 1:
                    mend = "For another, add --input-options sheet=NAME."
                    warnings.warn(f"Of the sheets of {file}, only {sheet!r} was read. {mend}", stacklevel=2)
            elif sheet not in book.sheet_names:
                raise InputError(f"{file} has no sheet {sheet!r}. {suggestion(sheet, book.sheet_names)}")
            return rows_in(sheet)
    except (CalamineError, OSError) as error:
        raise InputError(
            f"{file} cannot be read as a spreadsheet: {error}. Save it again, or as CSV."
        ) from error
