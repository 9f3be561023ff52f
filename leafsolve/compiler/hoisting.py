"""Constant hoisting: functions of constant tensors, such as transformed or quantized weights, move to a setup phase.

The backend runs that phase before the first call, and again only after a write to one of its inputs.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.launch import CallSequence
from leafsolve.ops import Host, Loop, Tensor

MAX_EXPANSION = 2  # of the bytes per store over the input bytes; the result of an upcast or a broadcast is not kept
MAX_QUANTIZED_BYTES = 2**27  # each length bucket's plan keeps its own, so further weights are quantized at each step

Step = CallSequence | Loop | Host


def hoist_constant_functions(phases: Sequence[Sequence[Step]]) -> tuple[list[Step], list[list[Step]]]:
    """Return the steps that depend only on constant tensors, and `phases` without them."""
    steps = [step for steps in phases for step in steps]
    writer_counts = Counter(root for step in steps for root in {tensor.root for tensor in _list_outputs(step)})
    hoisted_outputs: set[Tensor] = set()

    def is_constant(tensor: Tensor) -> bool:
        return tensor in hoisted_outputs or (tensor.is_constant and not writer_counts[tensor.root])

    def is_hoistable(function: DeviceFunction) -> bool:
        outputs = set(function.outputs)
        inputs = set(function.tensors) - outputs
        if function.scalars or not all(map(is_constant, inputs)):
            return False
        if any(tensor.persistent or writer_counts[tensor.root] > 1 for tensor in outputs):
            return False
        return _count_bytes(outputs) < MAX_EXPANSION * len(function.outputs) * _count_bytes(inputs)

    setup: dict[Step, None] = {}
    quantized_bytes = 0
    for step in steps:
        if isinstance(step, CallSequence) and not step.slice_count and all(map(is_hoistable, step.functions)):
            if KernelFeature.INT16_MATMULS in step.functions[0].features:
                quantized_bytes += _count_bytes(_list_outputs(step))
                if quantized_bytes > MAX_QUANTIZED_BYTES:
                    continue
            setup[step] = None
            hoisted_outputs.update(_list_outputs(step))
    return list(setup), [[step for step in steps if step not in setup] for steps in phases]


def _list_outputs(step: Step) -> Sequence[Tensor]:
    if isinstance(step, CallSequence):
        return [tensor for function in step.functions for tensor in function.outputs]
    return step.outputs


def _count_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size * tensor.dtype.numpy_dtype.itemsize for tensor in tensors)
