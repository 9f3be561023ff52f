"""Expands a list column of a training table into one numeric column per element."""

from collections import Counter

from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.terminal import warn
from leafsolve.data.tables.categories import list_categories
from leafsolve.data.tables.columns import MAX_CATEGORIES, Column, ColumnReader
from leafsolve.data.tables.list_parsing import measure_vector_length
from leafsolve.data.tables.lists import LIST_TYPES, infer_list_column_type
from leafsolve.data.tables.options import ColumnType, format_set_argument
from leafsolve.data.tables.table import Table


def resolve_list_target(table: Table, name: str, declared_type: ColumnType | None, task_type: ColumnType) -> ColumnType:
    """Return the type of the target `name`, which its task reads as `task_type`. Numbers may come as vectors."""
    list_type = declared_type or infer_list_column_type(table[name], is_target=False)
    if list_type == "vector" and task_type == "number":
        return "vector"
    if list_type in LIST_TYPES and task_type not in LIST_TYPES:
        content, task = ("labels", "multilabel") if list_type == "labels" else ("numbers", "values or multilabel")
        raise InputError(
            f"{table.source}: '{name}' holds lists of {content}, which need the task {task}; "
            f"for one class per list, pass {format_set_argument('columns', name, value='category')}"
        )
    return task_type


def expand_list_column(reader: ColumnReader, column: Column, is_target: bool) -> list[Column]:
    """Return a column for each index of a vector, or for each label. Any other `column` is returned as it is."""
    if column.type == "vector":
        length = measure_vector_length(reader.table, column.name, column.get_missing_markers(reader.options))
        return [column.copy_with(element=index, length=length) for index in range(length)]
    if column.type != "labels":
        return [column]
    counts = Counter(reader.read_label_lists(column).count_labels())
    if is_target and len(counts) < 2:
        argument = format_set_argument("columns", column.name, "separator", value="'/'")
        message = f"'{column.name}' has fewer than two labels; to split its cells at a slash, pass {argument}"
        raise OptionError(message, "target")
    if not is_target and len(counts) > MAX_CATEGORIES:
        warn(
            f"{reader.table.source}: '{column.name}' keeps the {MAX_CATEGORIES} most frequent of {len(counts):,} labels"
        )
        counts = Counter(dict(counts.most_common(MAX_CATEGORIES)))
        column = column.copy_with(merges=True)
    return [column.copy_with(element=label) for label in list_categories(counts, exact=True)]
