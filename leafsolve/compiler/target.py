"""The interface between the compiler and a kernel family. `cpu/` and `gpu/` each implement it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from textwrap import indent
from typing import ClassVar, Self

from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.launch import CallFormatter, CallSequence, Kernel, Launch
from leafsolve.ops import Map, Op, Phases


@dataclass(frozen=True, kw_only=True)
class Target(ABC):
    """A device's properties, and the kernels that follow from them. No timing changes the order of a sum."""

    name: ClassVar[str]
    overlaps_transfers: ClassVar[bool]  # whether batches are uploaded while kernels run
    hoists_constants: ClassVar[bool] = False  # whether plans may have a setup phase

    cores: int = 2
    max_arguments: int = 128
    max_group_size: int = 1
    disabled_features: tuple[KernelFeature, ...] = ()

    def is_enabled(self, feature: KernelFeature) -> bool:
        return feature not in self.disabled_features

    def disable_features(self, features: Sequence[KernelFeature]) -> Self:
        """Return a copy of this target that also does without `features`."""
        return replace(self, disabled_features=(*self.disabled_features, *features))

    @abstractmethod
    def optimize_phases(self, phases: Phases) -> Sequence[Sequence[Op | CallSequence]]:
        """Apply this target's passes, which may schedule some of the ops as call sequences."""

    def schedule_loop_body(self, body: Sequence[Map]) -> Sequence[Op | CallSequence]:
        """Apply this target's passes to the body of a loop that the host runs."""
        return body

    @abstractmethod
    def generate_functions(self, op: Map, may_split: bool = True) -> list[DeviceFunction]:
        """Return the functions that compute `op`: several if an operand is copied first, or a long sum is split."""

    @abstractmethod
    def group_launches(self, sequences: Sequence[CallSequence]) -> list[Launch]:
        """Pack `sequences` into as few launches as their dependencies allow."""

    @abstractmethod
    def generate_kernel_body(self, launch: Launch, call: CallFormatter) -> Iterator[str]:
        """Yield the lines that distribute the sequences of `launch` over its work-items."""

    @abstractmethod
    def get_preamble(self, features: set[KernelFeature]) -> str:
        """Return the definitions of `idx`, `uidx`, `STAGE` and whatever else functions with `features` use."""

    def format_kernel(self, name: str, kernel: Kernel) -> str:
        """Return the definition of `kernel`."""
        return f"kernel void {name}({', '.join(kernel.parameters)}) {{\n{indent(kernel.body, '  ')}\n}}"

    def format_program(self, library: str, kernels: Mapping[str, Kernel]) -> str:
        """Return the source of a program with `kernels`, which call the functions in `library`."""
        definitions = (self.format_kernel(name, Kernel(*kernel)) for name, kernel in kernels.items())
        return "\n\n".join([library, *definitions]) + "\n"
