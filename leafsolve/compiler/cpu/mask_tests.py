"""Emits the test of a contraction's mask over a tile."""

from collections.abc import Mapping

from leafsolve.compiler.block_builder import LoopRange
from leafsolve.compiler.codegen import FunctionBuilder
from leafsolve.ops import Expr
from leafsolve.ops.index import Axis


def emit_mask_test(builder: FunctionBuilder, mask: Expr | None, ranges: Mapping[Axis, LoopRange]) -> str:
    """Return the header of a block that runs if `mask` holds anywhere in `ranges`, or "" if there is no mask."""
    if mask is None:
        return ""
    is_selected, label = builder.declare("int", "1"), builder.create_name("selected")

    def emit_point() -> None:
        condition = f"{builder.emit_value(mask)} != 0.0f"
        if builder.get_lane_count(mask.axes) > 1:
            condition = f"any({condition})"
        builder.add_line(f"if ({condition}) goto {label};")

    builder.emit_loop_nest({axis: ranges[axis] for axis in ranges if axis in mask.axes}, emit_point)
    builder.add_line(f"{is_selected} = 0;")
    builder.add_line(f"{label}:;")
    return f"if ({is_selected})"
