"""Sheet selection, and the cells that only spreadsheets have."""

import numpy as np
import pytest

from tests.data.tables.helpers import (
    HEADER,
    INTEGERS,
    ROW_COUNT,
    ROWS,
    get_column_values,
    init_and_load,
    load_unlabelled,
    read_data_section,
    write_rows,
    write_workbook,
)


def make_report(rows):
    """Return a sheet in which the table has a margin, a title and a footer."""
    return [[None, *row] for row in ([], ["Made by", "the", "sales", "team"], [], HEADER, *rows, [], ["Source: us"])]


def test_sheet_with_the_table_is_selected():
    legend = [["Column", "Meaning"], ["a", "A reading"], ["y", "What happened"]]
    path = write_workbook(Legend=legend, Data=make_report(ROWS), Other=make_report(ROWS[:40]))
    np.testing.assert_allclose(get_column_values(init_and_load(path), "v"), INTEGERS, atol=1e-5)
    assert read_data_section()["sheet"] == "Data"
    assert len(init_and_load(path, "data.sheet=other").train) == 40


@pytest.mark.parametrize("row_counts", [{"Example": 2, "Data": ROW_COUNT}, {"test": 50, "train": ROW_COUNT}])
def test_main_sheet_is_selected_among_sheets_with_one_header(row_counts):
    path = write_workbook(**{name: [HEADER, *ROWS[:row_count]] for name, row_count in row_counts.items()})
    assert len(init_and_load(path).train) == ROW_COUNT


def test_row_of_error_cells_is_kept():
    preprocessing = init_and_load(write_rows([HEADER, *ROWS])).preprocessing
    path = write_workbook(Data=[HEADER, ROWS[0], ["#N/A"] * 3, ROWS[1], ["#DIV/0!"] * 3])
    assert len(load_unlabelled(preprocessing, path)) == 4
