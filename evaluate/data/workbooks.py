"""Reads the files that are not text: Excel and Parquet."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evaluate.errors import UserError


def sheets(file: Path) -> Iterator[list[list[Any]]]:
    """Each visible sheet's rows."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles and extensions
            values, formulas = (openpyxl.load_workbook(file, True, data_only=flag) for flag in (True, False))
            for sheet, source in zip(values.worksheets, formulas.worksheets, strict=True):
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs write wrong ones
                    source.reset_dimensions()
                    rows = [[_shown(cell) for cell in row] for row in sheet.iter_rows()]
                    _keep_typed_text(rows, source)
                    yield rows
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise UserError(f"{file} is not an Excel workbook ({error}). Save it as .xlsx or as CSV.") from None


def _shown(cell: Any) -> Any:
    """The value as the sheet shows it, where that differs: 007, or a date."""
    value = cell.value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().removesuffix("T00:00:00")
    if type(value) is int and re.fullmatch("0{2,}", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return value


def _keep_typed_text(rows: list[list[Any]], source: Any) -> None:
    """A formula that was never computed has no value. It is what someone typed, and is kept as text."""
    for row, typed in zip(rows, source.iter_rows(values_only=True), strict=True):
        for index, text in enumerate(typed):
            if row[index] is None and isinstance(text, str):
                row[index] = text


def parquet_rows(file: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(256):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file} is not a Parquet file ({error}). Write it again.") from None
