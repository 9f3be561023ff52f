"""Decides for a whole column whether 01/02/03 starts with the day, the month or the year."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.data.dates.fields import FieldOrder
from leafsolve.data.dates.formats import DateFormat
from leafsolve.data.dates.ordering import filter_by_row_order
from leafsolve.data.tables.dates.cells import DateCells, is_missing_date
from leafsolve.data.tables.options import ParseOptions, format_set_argument

Readings = Mapping[FieldOrder, Array]  # the wall-clock time of each distinct text, in each possible order


class OrderDescription(NamedTuple):
    first_field: str
    option: str  # the `DateFormat` field and the option that select the order
    value: bool


ORDERS: dict[FieldOrder, OrderDescription] = {
    "dmy": OrderDescription("the day", "day_first", True),
    "mdy": OrderDescription("the month", "day_first", False),
    "ymd": OrderDescription("the year", "year_first", True),
}


def read_local_seconds(cells: DateCells, trained: DateFormat) -> tuple[Array, DateFormat]:
    """Return the wall-clock time of each distinct text, and a format that records the order of their fields.

    An option decides, or else the validity of all cells, the training format, or the order of the rows.
    """
    readings = _parse_in_valid_orders(cells, cells.options.first_year or trained.first_year)
    separators = {layout.separator for layout in cells.fields.layouts} - {""}
    if not separators:
        return readings["dmy"], DateFormat()
    if order := _get_requested_order(cells, readings, trained):
        return readings[order], _create_format(order, None)

    orders = _find_plausible_orders(cells, readings, trained, separators)
    times = readings[orders[0]]
    is_ambiguous = np.any([np.abs(readings[order] - times) > 0 for order in orders], axis=0)
    if is_ambiguous.any():
        first_fields = " or ".join(ORDERS[order].first_field for order in orders)
        arguments = " or ".join(_format_order_argument(order, cells.options) for order in orders)
        raise InputError(
            f"{cells.describe_first_match(is_ambiguous)}, which could have {first_fields} first: pass {arguments}"
        )
    return times, _create_format(orders[0], min(separators)) if len(orders) == 1 else DateFormat()


def _create_format(order: FieldOrder, separator: str | None) -> DateFormat:
    return DateFormat.from_config({ORDERS[order].option: ORDERS[order].value, "separator": separator})


def _get_order(source: DateFormat | ParseOptions, allows_year_first: bool = True) -> FieldOrder | None:
    if source.year_first and allows_year_first:
        return "ymd"
    return None if source.day_first is None else "dmy" if source.day_first else "mdy"


def _parse_in_valid_orders(cells: DateCells, first_year: int | None) -> Readings:
    """Return the reading in each order in which all cells are valid. Raise `InputError` if there is none."""
    fields = cells.fields
    orders: list[FieldOrder] = ["dmy", "mdy"] if fields.get_max_width("first") else ["dmy"]
    if fields.get_max_width("last") and np.array_equal(fields.has_field("first"), fields.has_field("last")):
        orders.append("ymd")
    readings = {order: fields.compute_local_seconds(order, first_year) for order in orders}
    is_missing = np.array([text in cells.markers for text in cells.texts], bool)
    is_never_valid = np.isnan(list(readings.values())).all(axis=0)
    for index in np.flatnonzero(is_never_valid):
        is_missing[index] = is_missing_date(cells.texts[index], cells.markers)
    if (is_never_valid & ~is_missing).any():
        cells.reject_texts(is_never_valid & ~is_missing, "expected a date such as 2024-01-31")

    is_invalid = {order: np.isnan(times) & ~is_missing for order, times in readings.items()}
    if all(map(np.any, is_invalid.values())):
        rare, common = sorted((is_invalid["dmy"], is_invalid["mdy"]), key=np.count_nonzero)
        raise InputError(
            f"{cells.describe_first_match(rare)}, but another row holds '{cells.texts[int(common.argmax())]}', and no "
            "order of the day and the month fits both: write all dates in one order, such as 2024-01-31"
        )
    return {order: np.where(is_missing, np.nan, readings[order]) for order in orders if not is_invalid[order].any()}


def _get_requested_order(cells: DateCells, readings: Readings, trained: DateFormat) -> FieldOrder | None:
    """Return the order that the options give. If a cell is invalid in it, raise unless it is the training file's."""
    order = _get_order(cells.options, allows_year_first=bool(cells.fields.get_max_width("last")))
    if order and order not in readings:
        if order == _get_order(trained):
            return None
        is_invalid = np.isnan(cells.fields.compute_local_seconds(order, None)) & cells.fields.has_field("first")
        raise InputError(
            f"{cells.describe_first_match(is_invalid)}, which is not a date with {ORDERS[order].first_field} first: "
            f"pass {_format_order_argument(next(iter(readings)), cells.options)}"
        )
    return order


def _find_plausible_orders(
    cells: DateCells, readings: Readings, trained: DateFormat, separators: set[str]
) -> list[FieldOrder]:
    """Return those of the valid orders that the training format and the order of the rows leave."""
    if len(readings) == 1:
        return list(readings)
    trained_order = _get_order(trained)
    if trained_order and trained_order in readings and trained.separator is None:
        return [trained_order]
    orders = filter_by_row_order({order: cells.expand_to_rows(times) for order, times in readings.items()})
    if trained_order in readings and trained.separator in separators:
        is_contradicted = trained_order not in orders
        return [order for order in readings if order == trained_order or (is_contradicted and order in orders)]
    if len(orders) > 1 and not _may_have_year_first(readings, separators):
        return [order for order in orders if order != "ymd"]
    return orders


def _may_have_year_first(readings: Readings, separators: set[str]) -> bool:
    """Return whether dates such as 24-01-31 span far fewer years with the year first, which is otherwise rare."""
    spans = {order: np.nanmax(times) - np.nanmin(times) for order, times in readings.items()}
    return "." not in separators and bool(3 * spans.pop("ymd", np.inf) < min(spans.values()))


def _format_order_argument(order: FieldOrder, options: ParseOptions) -> str:
    argument = format_set_argument(ORDERS[order].option, value=str(ORDERS[order].value).lower())
    must_reset = options.year_first and order != "ymd"
    return f"{argument} {format_set_argument('year_first', value='false')}" if must_reset else argument
