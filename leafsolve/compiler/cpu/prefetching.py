"""Assigns prefetches to the contractions of a fusion group, so that later ops find their part of a slice in cache.

The ops between contractions wait for memory, which is idle during the contractions.
"""

from dataclasses import replace

from leafsolve.compiler.cpu.fusion_groups import FusionGroup
from leafsolve.compiler.cpu.int16_matmul import Int16Matmul
from leafsolve.compiler.cpu.properties import CpuProperties
from leafsolve.compiler.layout import get_address, lower_load
from leafsolve.ops import Map
from leafsolve.ops.graph import SlicePrefetch


def assign_prefetches(group: FusionGroup, cpu: CpuProperties) -> list[Map]:
    """Return the ops of `group`. Each large tensor is prefetched by the last contraction before its first access."""
    contraction_indices = [
        index for index, op in enumerate(group.ops) if op.has_contraction and not isinstance(op, Int16Matmul)
    ]
    if not contraction_indices or group.iteration_space:
        return group.ops
    ops, unvisited = list(group.ops), set(group.shared_tensors)
    for index, op in enumerate(group.ops):
        owner = max((other for other in contraction_indices if other < index), default=contraction_indices[-1])
        for access in (*op.loads, *op.targets):
            tensor = access.data.tensor
            if tensor in unvisited and tensor.size > cpu.cache_floats and tensor.row_axis == tensor.order[0]:
                unvisited.remove(tensor)
                if op.bound_axes and (stride := get_address(lower_load(access)).get_coefficient(op.bound_axes[-1])):
                    prefetch = SlicePrefetch(tensor, stride, slice_offset=int(owner >= index))
                    ops[owner] = replace(ops[owner], prefetches=(*ops[owner].prefetches, prefetch))
    return ops
