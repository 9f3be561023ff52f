"""Reads tables from spreadsheets, whose cells keep their types."""

import io
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from leafsolve.base.errors import InputError, format_suggestion
from leafsolve.base.terminal import format_count, format_list
from leafsolve.data.tables.grid import cell_to_text
from leafsolve.data.tables.layout import EMPTY_TABLE_MESSAGE, HEAD_ROW_COUNT, HeaderOption, RowRange, detect_layout
from leafsolve.data.tables.options import ExpectedColumns, ParseOptions, format_set_argument, normalize_column_name
from leafsolve.data.tables.table import ColumnData, Table

TAIL_ROW_COUNT = 50  # at the end of a sheet, searched for a footer
MAX_NARROW_COLUMNS = 2  # in a table this narrow, an empty row is a row of missing values; in a wider one, spacing


def read_workbook(path: Path, content: bytes, options: ParseOptions, expected: ExpectedColumns) -> Table:
    """Read the largest of the sheets that have the most `expected` columns.

    Among the sheets with the same header, prefer one named "train", and then the first of at least half that size.
    """
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = {sheet.name: sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet}
        if options.sheet is None:
            names = [name for name, sheet in sheets.items() if sheet.visible == SheetVisibleEnum.Visible]
        else:
            names = [name for name in sheets if normalize_column_name(name) == normalize_column_name(options.sheet)]
            if not names:
                raise InputError(f"{path}: has no sheet '{options.sheet}' {format_suggestion(options.sheet, sheets)}")
        sheet_rows = {name: _read_rows(workbook, name) for name in names}
    except CalamineError as error:
        raise InputError(f"{path}: is truncated, or is not a spreadsheet ({error})") from error

    tables = {}
    failures = [(0, f"{path}: is empty")]  # row counts and messages
    for name, rows in sheet_rows.items():
        try:
            tables[name] = _parse_sheet(str(path), rows, options, expected)
        except InputError as error:
            failures.append((len(rows), str(error)))

    def count_expected_columns(table: Table) -> int:
        return sum(map(table.has_column, expected))

    def score_table(table: Table) -> tuple[int, int]:
        return count_expected_columns(table), table.row_count * len(table.names)

    best = max(tables.values(), key=score_table, default=None)
    failed_row_count, message = max(failures)
    if best is None or (failed_row_count > best.row_count and not count_expected_columns(best)):
        raise InputError(message)
    selected_name, *similar_names = sorted(
        (name for name, table in tables.items() if table.names == best.names),
        key=lambda name: ("train" not in name.lower(), 2 * tables[name].row_count < best.row_count),
    )
    table = tables[selected_name]
    if len(sheets) > 1:
        table.detected_options.sheet = selected_name
    if similar_names:
        argument = format_set_argument("sheet", value=similar_names[0])
        table.warnings.append(
            f"reading sheet '{selected_name}', not {format_list(similar_names)}; to select another, pass {argument}"
        )
    return table


def _read_rows(workbook: CalamineWorkbook, sheet_name: str) -> list[list[Any]]:
    """Return a sheet's rows. Error cells become "#N/A", so that a row of errors is not an empty row."""
    sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    return [["#N/A" if type(cell) is CellError else cell for cell in row] for row in rows]


def _resolve_header_option(source: str, header: HeaderOption, row_count: int) -> HeaderOption:
    """Return `header`, with a row number converted to an index."""
    if type(header) is not int:
        return header
    if header > min(row_count, HEAD_ROW_COUNT):
        raise InputError(
            f"{source}: row {header} is not a header: data.header must be among the first {HEAD_ROW_COUNT}"
        )
    return header - 1 if header else False


def _parse_sheet(source: str, rows: list[list[Any]], options: ParseOptions, expected: ExpectedColumns) -> Table:
    rows = rows[: options.last_line]
    head_stop = HEAD_ROW_COUNT + (options.first_line or 0)
    sample_indices = [index for index in range(len(rows)) if not head_stop <= index < len(rows) - TAIL_ROW_COUNT]
    sample = [rows[index] for index in sample_indices]
    first_column = min((column for row in sample for column, cell in enumerate(row) if cell_to_text(cell)), default=0)
    header = _resolve_header_option(source, options.header, len(rows))
    row_numbers = [index + 1 for index in sample_indices]
    row_range = RowRange.from_options(options, row_numbers)
    layout = detect_layout(source, [row[first_column:] for row in sample], expected, header, row_range)
    layout.reject_ambiguous_start(source, "row", row_numbers)
    warnings = layout.format_warnings("row", row_numbers)

    stop = sample_indices[layout.stop] if layout.stop < len(sample) else len(rows)
    body = rows[sample_indices[layout.start] : stop]
    nonempty_indices = [index for index, row in enumerate(body) if any(map(cell_to_text, row))]
    if not nonempty_indices:
        raise InputError(f"{source}: {EMPTY_TABLE_MESSAGE}")
    data_range = range(nonempty_indices[0] if len(layout.header) > 1 else 0, nonempty_indices[-1] + 1)
    data_indices = data_range if len(layout.header) <= MAX_NARROW_COLUMNS else nonempty_indices
    if skipped_count := len(data_range) - len(data_indices):
        warnings.append(f"skipped {format_count(skipped_count, 'empty row')} inside the table")

    data_rows = [body[index][first_column:] for index in data_indices]
    columns = [ColumnData.from_objects(cells) for cells in zip(*data_rows, strict=True)]
    detected_options = ParseOptions(header=None if layout.has_header else False)
    return Table(source, layout.header, columns, detected_options, warnings=warnings)
