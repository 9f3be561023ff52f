"""A launch: the device functions that one kernel calls, and its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.fusion import AccessSet
from leafsolve.compiler.syntax import get_pointer_type
from leafsolve.ops import Expr, Tensor, runtime_scalar
from leafsolve.ops.graph import IterationSpace
from leafsolve.ops.index import LOOP_COUNTER_NAMES

COUNTER_VARIABLES = {runtime_scalar(name): name for name in LOOP_COUNTER_NAMES}  # in a kernel that holds the loop


class Kernel(NamedTuple):
    """The source of a kernel, without its name and its target's prologue."""

    parameters: tuple[str, ...]  # buffers, then offsets, then scalars
    body: str
    group_size: int
    local_floats: int


@dataclass(eq=False)
class CallSequence:
    """Functions that each of `item_count` work-items calls in order, for each of its slices and loop iterations."""

    functions: list[DeviceFunction]
    item_count: int = 1
    slice_count: int = 0
    arena: Tensor | None = None  # one row for each work-item, which holds the tensors in `arena_offsets`
    arena_offsets: dict[Tensor, int] = field(default_factory=dict)
    iteration_space: IterationSpace | None = None

    @property
    def accesses(self) -> AccessSet:
        outputs = [tensor for function in self.functions for tensor in function.outputs]
        return AccessSet.from_tensors(self.tensors, outputs)

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that the kernel receives as arguments."""
        accessed = (tensor for function in self.functions for tensor in function.tensors)
        tensors = [tensor for tensor in accessed if tensor not in self.arena_offsets]
        return [*tensors, self.arena] if self.arena else tensors


CallFormatter = Callable[..., str]  # formats the call of a function in a sequence, after its target's own arguments


@dataclass(eq=False)
class Launch:
    """One kernel over `item_count` work-items. Its sequences are independent of each other."""

    sequences: list[CallSequence]
    item_count: int

    @property
    def functions(self) -> list[DeviceFunction]:
        return [function for sequence in self.sequences for function in sequence.functions]

    @property
    def group_size(self) -> int:
        """The required work-group size, or 0."""
        return self.sequences[0].functions[0].group_size

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for sequence in self.sequences for tensor in sequence.tensors))

    @property
    def roots(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor.root for tensor in self.tensors))

    @property
    def views(self) -> list[Tensor]:
        """The tensors whose offsets are arguments, so that layers of one shape share a kernel."""
        return [tensor for tensor in self.tensors if tensor.base]

    @property
    def scalars(self) -> list[Expr]:
        """The values that the host computes for each launch."""
        has_loop = any(sequence.iteration_space for sequence in self.sequences)
        scalars = dict.fromkeys(scalar for function in self.functions for scalar in function.scalars)
        return [scalar for scalar in scalars if not (has_loop and scalar in COUNTER_VARIABLES)]

    @property
    def features(self) -> set[KernelFeature]:
        features = {feature for function in self.functions for feature in function.features}
        return features | {KernelFeature.FUSION_GROUPS} if len(self.functions) > 1 else features

    @property
    def tilings(self) -> dict[str, int]:
        """The number of candidate tilings of each of its matmuls, by key."""
        return dict(function.tiling for function in self.functions if function.tiling)

    @property
    def argument_count(self) -> int:
        return len(self.roots) + len(self.views) + len(self.scalars)

    def generate_kernel(
        self,
        get_function_name: Callable[[DeviceFunction], str],
        generate_body: Callable[[Launch, CallFormatter], Iterable[str]],
    ) -> Kernel:
        """Return the kernel whose lines `generate_body` yields."""
        buffers = {root: f"b{index}" for index, root in enumerate(self.roots)}
        offsets = {view: f"o{index}" for index, view in enumerate(self.views)}
        scalars = {scalar: f"s{index}" for index, scalar in enumerate(self.scalars)}
        scalar_names = COUNTER_VARIABLES | scalars

        def format_pointer(tensor: Tensor, sequence: CallSequence) -> str:
            if sequence.arena and tensor in sequence.arena_offsets:
                row = f"{buffers[sequence.arena]} + item * {sequence.arena.shape[1]}"
                return f"({get_pointer_type(tensor.dtype)})({row} + {sequence.arena_offsets[tensor]})"
            return f"{buffers[tensor.root]} + {offsets[tensor]}" if tensor.base else buffers[tensor]

        def format_call(function: DeviceFunction, sequence: CallSequence, *target_arguments: str) -> str:
            pointers = [format_pointer(tensor, sequence) for tensor in function.tensors]
            arguments = [*target_arguments, *pointers, *(scalar_names[scalar] for scalar in function.scalars)]
            return f"{get_function_name(function)}({', '.join(arguments)});"

        parameters = (
            *(get_pointer_type(root.dtype) + name for root, name in buffers.items()),
            *(f"ulong {name}" for name in offsets.values()),
            *(f"float {name}" for name in scalars.values()),
        )
        local_floats = max(function.local_floats for function in self.functions)
        return Kernel(parameters, "\n".join(generate_body(self, format_call)), self.group_size, local_floats)


@dataclass(eq=False)
class HostLoop:
    """A loop whose launches the host enqueues at each iteration."""

    launches: list[Launch]
    iteration_space: IterationSpace

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for launch in self.launches for tensor in launch.tensors]


def format_loop_headers(space: IterationSpace) -> list[str]:
    """Return the opening line of a C loop for each counter of `space`, outermost first."""
    headers = []
    for level, (name, size) in enumerate(zip(LOOP_COUNTER_NAMES, space.sizes, strict=False)):
        last = f"MIN({LOOP_COUNTER_NAMES[0]}, {size - 1})" if level and space.triangular else size - 1
        bounds = f"{last}; {name} >= 0; {name}--" if space.reverse else f"0; {name} <= {last}; {name}++"
        headers.append(f"for (idx {name} = {bounds}) {{")
    return headers
