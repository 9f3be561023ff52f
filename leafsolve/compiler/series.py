"""Kernels that run several steps in one launch. They read each step's scalars from a table in global memory."""

from textwrap import indent

from leafsolve.compiler.launch import Kernel
from leafsolve.compiler.serialized_plan import SerializedPlan
from leafsolve.ops.backend import MAX_SERIES_LENGTH

SERIES_PARAMETER = "global const float *table"  # the number of steps, and then one row of scalars for each


def format_series_loop(body: str, scalar_count: int) -> str:
    """Return a loop that runs `body` for each row of the table, with that row's scalars as `s0`, `s1`, ..."""
    scalars = [f"float s{index} = table[1 + row * {scalar_count} + {index}];" for index in range(scalar_count)]
    lines = indent("\n".join([*scalars, body]), "  ")
    return f'_Pragma("unroll 1") for (int row = 0, row_count = table[0]; row < row_count; row++) {{\n{lines}\n}}'


def convert_to_series(plan: SerializedPlan) -> SerializedPlan:
    """Return `plan` as a series kernel if it is one launch of one CPU work-item, which costs as much as its work."""
    match plan["phases"]:
        case [*_, [{"item_count": 1, "group_size": 0, "scalars": [_, *_]}]]:  # after an optional setup phase
            launch = plan["phases"][-1][0]
            assert isinstance(launch, dict)
        case _:
            return plan
    kernel = Kernel(*plan["kernels"][launch["name"]])
    scalar_count = len(launch["scalars"])
    series_kernel = kernel._replace(
        parameters=(*kernel.parameters[:-scalar_count], SERIES_PARAMETER),
        body=format_series_loop(kernel.body, scalar_count),
    )
    return plan | {
        "kernels": plan["kernels"] | {launch["name"]: series_kernel},
        "phases": [*plan["phases"][:-1], [launch | {"series_length": MAX_SERIES_LENGTH}]],
    }
