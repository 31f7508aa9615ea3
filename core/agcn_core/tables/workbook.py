"""A worksheet as CSV, so that titles, headers and cells are treated as in any other delimited text."""

import csv
from collections.abc import Sequence
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from agcn_core.config.tables import FileFormat
from agcn_core.errors import AgcnError, get_first_line
from agcn_core.graph.encoding import format_category
from agcn_core.tables.text_files import HEADER_SEARCH_LINES, count_expected_names

_MAX_EXACT_NUMBER = 10**15  # A spreadsheet keeps 15 digits.


def write_sheet(file: Path, copy: Path, file_format: FileFormat, expected_columns: Sequence[str]) -> None:
    """Write the sheet `file_format.sheet` to `copy`, or else the one that has the most of `expected_columns`.

    Raises:
        AgcnError: If `file` is not a workbook, has no such sheet, or has several that fit.
    """
    sheet_name, decimal_mark = file_format.sheet, "," if file_format.decimal == "comma" else "."
    try:
        with file.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as workbook:
            names = workbook.sheet_names
            if sheet_name is not None and sheet_name not in names:
                raise AgcnError(f'{file.name} has no sheet "{sheet_name}"; it has {", ".join(names)}.')
            selected_names = names if sheet_name is None else [sheet_name]
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in selected_names]
    except CalamineError as error:
        raise AgcnError(f"{file.name} is not a workbook: {get_first_line(error)}") from None
    counts = [_count_header_matches(sheet, expected_columns) for sheet in sheets]
    if counts.count(len(expected_columns)) > 1:
        fitting = ", ".join(sheet.name for sheet, count in zip(sheets, counts, strict=True) if count == max(counts))
        raise AgcnError(f"{file.name} has several sheets with these columns: {fitting}. Set sheet, or keep one.")
    sheet = sheets[counts.index(max(counts))]
    with copy.open("w", encoding="utf-8", newline="") as output:
        rows = sheet.iter_rows() if sheet.height else ()
        writer = csv.writer(output, lineterminator="\n", quoting=csv.QUOTE_ALL)
        writer.writerows([_format_cell(value, decimal_mark) for value in row] for row in rows)


def _count_header_matches(sheet: CalamineSheet, expected_columns: Sequence[str]) -> int:
    rows = sheet.to_python(nrows=HEADER_SEARCH_LINES)
    return max((count_expected_names([*map(str, row)], expected_columns) for row in rows), default=-1)


def _format_cell(value: object, decimal_mark: str) -> str:
    if isinstance(value, int | float):
        # In this notation an id is refused as rounded, and a time or a number is still read.
        text = f"{value:.15E}" if abs(value) >= _MAX_EXACT_NUMBER else format_category(value)
        return text.replace(".", decimal_mark)
    return str(value)
