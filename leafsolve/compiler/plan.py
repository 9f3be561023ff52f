"""The plan: ops fused, packed into launches, and assigned buffers. It needs no device."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from leafsolve.compiler.arguments import split_by_argument_limit
from leafsolve.compiler.buffer_assignment import BufferAssignment, get_buffer_bytes
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.function_cache import function_cache_scope
from leafsolve.compiler.fusion import fuse_epilogues
from leafsolve.compiler.hoisting import Step, hoist_constant_functions
from leafsolve.compiler.launch import CallSequence, HostLoop, Kernel, Launch
from leafsolve.compiler.loops import optimize_loop_layouts
from leafsolve.compiler.recomputation import assign_buffers, schedule_once
from leafsolve.compiler.syntax import MACROS
from leafsolve.compiler.target import Target
from leafsolve.compiler.views import eliminate_copies
from leafsolve.ops import Host, Loop, Map, Op, Phases, Tensor, eliminate_dead_code


class Plan:
    """The launches, host loops and host calls of each of `phases`. Unless `optimized`, no op is fused or rewritten.

    If there are `setup_inputs`, an additional first phase computes all that depends only on those constant tensors.
    """

    @function_cache_scope()
    def __init__(self, phases: Phases, target: Target, optimized: bool = True) -> None:
        self.target = target
        self._optimized = optimized
        phases = [split_by_argument_limit(ops, target.max_arguments) for ops in eliminate_dead_code(phases)]
        scheduled = target.optimize_phases(phases) if optimized else phases
        steps = [self._generate_steps(ops) for ops in scheduled]
        setup, steps = hoist_constant_functions(steps) if optimized and target.hoists_constants else ([], steps)
        setup_tensors = (tensor for step in setup if isinstance(step, CallSequence) for tensor in step.tensors)
        self.setup_inputs: list[Tensor] = list(dict.fromkeys(tensor for tensor in setup_tensors if tensor.persistent))
        self.phases = list(map(self._schedule_phase, [setup, *steps] if setup else steps))

    def _generate_steps(self, ops: Iterable[Op | CallSequence]) -> list[Step]:
        """Return `ops` with each map replaced by the calls of its functions."""
        steps: list[Step] = []
        for op in ops:
            if isinstance(op, Map):
                functions = self.target.generate_functions(op)
                steps += [CallSequence([function], function.item_count) for function in functions]
            else:
                steps.append(op)
        return steps

    def _schedule_phase(self, steps: Iterable[Step]) -> list[Launch | HostLoop | Host]:
        scheduled: list[Launch | HostLoop | Host] = []
        for is_on_device, run in groupby(steps, lambda step: isinstance(step, CallSequence)):
            if is_on_device:
                scheduled += self._pack_launches(run)
            else:
                host_ops = (op for op in run if isinstance(op, Loop | Host))
                scheduled += [self._schedule_loop(op) if isinstance(op, Loop) else op for op in host_ops]
        return scheduled

    def _schedule_loop(self, loop: Loop) -> HostLoop:
        body = self.target.schedule_loop_body(loop.body) if self._optimized else loop.body
        return HostLoop(self._pack_launches(self._generate_steps(body)), loop.iteration_space)

    def _pack_launches(self, steps: Iterable[Step]) -> list[Launch]:
        return self.target.group_launches([step for step in steps if isinstance(step, CallSequence)])

    @property
    def launches(self) -> list[Launch]:
        """All launches in order. Those of a loop appear once."""
        steps = (step for steps in self.phases for step in steps if not isinstance(step, Host))
        return [launch for step in steps for launch in (step.launches if isinstance(step, HostLoop) else [step])]

    @property
    def features(self) -> set[KernelFeature]:
        return {feature for launch in self.launches for feature in launch.features}

    def generate_kernels(self) -> tuple[str, dict[str, Kernel], list[str]]:
        """Return the source of the distinct functions, the distinct kernels by name, and each launch's kernel name."""
        function_names: dict[str, str] = {}
        kernel_names: dict[Kernel, str] = {}

        def get_function_name(function: DeviceFunction) -> str:
            return function_names.setdefault(function.code, f"stage{len(function_names)}")

        kernels = (
            launch.generate_kernel(get_function_name, self.target.generate_kernel_body) for launch in self.launches
        )
        names = [kernel_names.setdefault(kernel, f"kernel{len(kernel_names)}") for kernel in kernels]
        functions = (f"STAGE {name}{code}" for code, name in function_names.items())
        library = "\n\n".join([self.target.get_preamble(self.features), MACROS, *functions])
        return library, {name: kernel for kernel, name in kernel_names.items()}, names

    def generate_source(self) -> tuple[str, list[str]]:
        """Return the source of the whole program, and each launch's kernel name."""
        library, kernels, names = self.generate_kernels()
        return self.target.format_program(library, kernels), names

    def assign_buffers(self) -> BufferAssignment:
        return assign_buffers(schedule_once(self.phases))


def estimate_buffer_sizes(*phases: Sequence[Op]) -> list[int]:
    """Return the approximate size in bytes of each buffer that `phases` need, on any device."""
    fused = optimize_loop_layouts(fuse_epilogues(eliminate_copies(eliminate_dead_code(phases))))
    assignment = BufferAssignment([op.inputs + op.outputs for op in ops] for ops in fused)
    return assignment.sizes + [get_buffer_bytes(root) for root in assignment.persistent]
