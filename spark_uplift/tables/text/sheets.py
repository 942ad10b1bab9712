"""Spreadsheets, as the CSV text that holds the same values."""

import csv
import io
import warnings
from collections.abc import Mapping
from functools import cache

from spark_uplift.errors import InputError, suggestion
from spark_uplift.tables.text.readings import Opened, Roles
from spark_uplift.tables.text.spool import read_csv_files


def read_sheets(
    files: list[str], keys: list[str], roles: Roles | None, options: Mapping[str, str], keep_text: bool
) -> Opened:
    text_of = cache(lambda file: _text(file, options.get("sheet")))
    given = {**options, "sep": ",", "quote": '"', "escape": "", "encoding": "utf-8", "decimal": "."}
    opened = read_csv_files(files, keys, roles, given, keep_text, lambda file: io.BytesIO(text_of(file)))
    return Opened(opened.table, None, opened.texts)


def _text(file: str, sheet: str | None) -> bytes:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with CalamineWorkbook.from_path(file) as book:
            if sheet is None:
                shown = [one.name for one in book.sheets_metadata if one.visible == SheetVisibleEnum.Visible]
                sheet, *others = shown or book.sheet_names
                if others:
                    mend = "For another, add --input-options sheet=NAME."
                    warnings.warn(f"Of the sheets of {file}, only {sheet!r} was read. {mend}", stacklevel=2)
            elif sheet not in book.sheet_names:
                raise InputError(f"{file} has no sheet {sheet!r}. {suggestion(sheet, book.sheet_names)}")
            rows = book.get_sheet_by_name(sheet, load_merged_cells=False).to_python()
    except (CalamineError, OSError) as error:
        raise InputError(
            f"{file} cannot be read as a spreadsheet: {error}. Save it again, or as CSV."
        ) from error
    text = io.StringIO()
    # A sheet holds every number as a double.
    csv.writer(text).writerows(
        [int(v) if isinstance(v, float) and v.is_integer() else v for v in row] for row in rows
    )
    return text.getvalue().encode()
