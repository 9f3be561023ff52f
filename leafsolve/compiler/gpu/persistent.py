"""Merges consecutive small launches of a serialized plan into persistent kernels, which compute the same bits.

A persistent kernel calls the merged kernels as functions, with a grid-wide barrier between them. OpenCL does not
promise that all work-groups are resident, so the kernel first counts those that are, and only they take part
(Sorensen et al., "Portable inter-workgroup barrier synchronisation for GPUs", 2016). Every wait is bounded.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from textwrap import indent
from typing import Any

from leafsolve.compiler.gpu.work_group import GROUPS_PER_UNIT, GpuProperties
from leafsolve.compiler.launch import Kernel
from leafsolve.compiler.serialized_plan import (
    GRID_STATE,
    SerializedLaunch,
    SerializedPlan,
    SerializedStep,
    flatten_steps,
)
from leafsolve.compiler.series import SERIES_PARAMETER, format_series_loop
from leafsolve.ops.backend import MAX_SERIES_LENGTH
from leafsolve.ops.graph import IterationSpace
from leafsolve.ops.index import LOOP_COUNTER_NAMES

MAX_WAVES = 8  # a launch with more work-groups for each resident one needs a higher occupancy
MAX_MERGED_WORK = 2**15  # multiply-adds for each lane, above which a matmul is faster as a launch of its own
MAX_KERNEL_WORK = 2**20  # the same for a whole persistent launch: milliseconds, far below a display's watchdog
BARRIER_WORK = 2**11  # the cost of a grid barrier, in the same unit
GRID_STATE_WORDS = 128
TIMEOUT_WORD = 96  # of the grid state: nonzero once a wait has timed out, or arrivals were miscounted

# The counters lie in different cache lines. The last work-group to exit resets them, except for the timeout flag.
GRID_FUNCTIONS = f"""
#if defined(__NV_CL_C_VERSION) && HAS_SCOPED_FENCE
#define DEVICE_FENCE __asm__ volatile("fence.acq_rel.gpu;" ::: "memory")
#elif defined(__NV_CL_C_VERSION)
#define DEVICE_FENCE __asm__ volatile("membar.gl;" ::: "memory")
#elif defined(__AMDGCN__)
#define DEVICE_FENCE __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent")
#elif defined(__x86_64__) || defined(__aarch64__)
#define DEVICE_FENCE __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define JOIN_COUNT MIN(get_num_groups(0), COMPUTE_UNITS)
#define JOIN_POLLS 10000000
#define MAX_POLLS 20000000000ul
#elif __OPENCL_C_VERSION__ >= 200
#define DEVICE_FENCE atomic_work_item_fence(CLK_GLOBAL_MEM_FENCE, memory_order_acq_rel, memory_scope_device)
#else
#error this OpenCL C has no memory fence of device scope
#endif
#ifndef MAX_POLLS
#define JOIN_COUNT get_num_groups(0)
#define JOIN_POLLS 16
#define MAX_POLLS 1000000
#endif
#if defined(__NV_CL_C_VERSION) && HAS_SCOPED_FENCE // acquire and release accesses are cheaper than fences
INLINE uint POLL(global volatile uint *counter) {{
  uint value;
  __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}}
#define FENCE_AFTER_POLL
#define INCREMENT_RELEASE(counter) \\
  __asm__ volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(counter) : "memory")
#else
#if defined(__NV_CL_C_VERSION) || defined(__x86_64__) || defined(__aarch64__)
#define POLL(counter) (*(counter))
#else
#define POLL(counter) atomic_or(counter, 0)
#endif
#define FENCE_AFTER_POLL DEVICE_FENCE
#define INCREMENT_RELEASE(counter) DEVICE_FENCE; atomic_inc(counter)
#endif
#ifdef __NV_CL_C_VERSION // keeps the compiler from hoisting every branch's indices into registers
#define RELOAD_THREAD __asm__ volatile("mov.u32 %0, %%tid.x;" : "=r"(thread))
#else
#define RELOAD_THREAD
#endif
#define JOINED (grid + 0)
#define EXITED (grid + 1)
#define RESIDENT (grid + 32)
#define ARRIVED (grid + 64)
#define CLOSED 0x40000000u
#define GROUP_BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
typedef struct {{ int branch, site, item_count, step0, step1; }} TableRow;

INLINE void wait_for_count(global volatile uint *grid, global volatile uint *counter, uint expected) {{
  for (ulong polls = 0; POLL(counter) < expected; polls++)
    if (polls == MAX_POLLS) {{
      atomic_xchg(grid + {TIMEOUT_WORD}, 1);
      atomic_or(ARRIVED, CLOSED);
      break;
    }}
}}

INLINE void join_grid(global volatile uint *grid, local uint *membership) {{
  uint rank = atomic_inc(JOINED);
  if (rank == 0) {{
    for (uint seen = 1, idle_polls = 0; seen < JOIN_COUNT && idle_polls < JOIN_POLLS;) {{
      uint joined = POLL(JOINED);
      idle_polls = joined == seen ? idle_polls + 1 : 0;
      seen = joined;
    }}
    atomic_xchg(RESIDENT, atomic_or(JOINED, CLOSED));
  }}
  wait_for_count(grid, RESIDENT, 1);
  uint resident = POLL(RESIDENT);
  membership[0] = resident == get_num_groups(0) ? get_group_id(0) : resident ? rank : CLOSED;
  membership[1] = resident;
}}

INLINE void exit_grid(global volatile uint *grid, uint expected) {{
  DEVICE_FENCE;
  if (atomic_inc(EXITED) + 1 == get_num_groups(0)) {{
    DEVICE_FENCE;
    if (POLL(ARRIVED) != expected) atomic_xchg(grid + {TIMEOUT_WORD}, 1);
    *JOINED = 0, *EXITED = 0, *RESIDENT = 0, *ARRIVED = 0;
  }}
}}
"""
# One loop over a table of launches, with a branch for each: PoCL's compile time is exponential in consecutive loops
# with barriers. Without END_OF_BRANCH, it has all threads follow thread 0 into the last branch.
# A work-group that has no item in a launch neither waits for it nor is waited for.
STEP_LOOP = """\
_Pragma("unroll 1") for (int index = 0; index < {launch_count}; index++) {{
  TableRow launch = {table}[index];
  int item_count = launch.item_count, step0 = launch.step0, step1 = launch.step1;
  _Pragma("unroll 1") for (int item = rank; item < item_count; item += resident) {{
    if (thread == 0 && item == rank) {{ wait_for_count(grid, ARRIVED, expected); FENCE_AFTER_POLL; }}
    GROUP_BARRIER;
    RELOAD_THREAD;
    {branches}
    GROUP_BARRIER;
    if (thread == 0 && item + resident >= item_count) {{ INCREMENT_RELEASE(ARRIVED); }}
    END_OF_BRANCH
  }}
  expected += MIN(item_count, resident);
}}"""
KERNEL_BODY = """\
local uint membership[2];
if (thread == 0) join_grid(grid, membership);
GROUP_BARRIER;
int rank = membership[0], resident = membership[1];
uint expected = 0;
{steps}
if (thread == 0) exit_grid(grid, expected);"""


def merge_launches(plan: SerializedPlan, gpu: GpuProperties, max_arguments: int) -> SerializedPlan:
    """Return `plan` with persistent kernels of up to `max_arguments` arguments. It uses the same buffers."""
    kernels = {name: Kernel(*fields) for name, fields in plan["kernels"].items()}
    functions: dict[str, str] = {}
    phases: list[list[SerializedStep]] = []
    for steps in plan["phases"]:
        segments = list(_split_into_segments(steps, gpu, max_arguments))
        phases.append([])
        for segment in segments:
            is_single_launch = len(segment) == 1 and isinstance(segment[0], dict)
            if (is_single_launch and len(segments) > 1) or not _is_mergeable(segment[0], gpu):
                phases[-1] += segment
                continue
            name = f"persistent{len(kernels)}"
            kernels[name], functions[name], launch = _build_launch(
                name, segment, kernels, gpu, is_whole_phase=len(segments) == 1
            )
            phases[-1].append(launch)
            functions |= {
                call["name"]: _format_function(call["name"], kernels[call["name"]]) for call in flatten_steps(segment)
            }
    names = {launch["name"] for steps in phases for launch in flatten_steps(steps)}
    grid_functions = (
        f"#define COMPUTE_UNITS {gpu.cores}\n#define HAS_SCOPED_FENCE {int(gpu.tensor_cores)}{GRID_FUNCTIONS}"
    )
    return {
        **plan,
        "library": "\n\n".join([plan["library"], grid_functions, *functions.values()]),
        "kernels": {name: kernel for name, kernel in kernels.items() if name in names},
        "phases": phases,
    }


def _estimate_work(steps: Iterable[SerializedStep], gpu: GpuProperties) -> float:
    """Return the multiply-adds of `steps` for each lane of `gpu`, including their grid barriers."""
    total = 0.0
    for step in steps:
        if isinstance(step, dict):
            total += BARRIER_WORK + sum(cycles for _, cycles, _ in step["functions"]) / (gpu.cores * gpu.lanes)
        elif not isinstance(step, int):
            total += math.prod(IterationSpace(*step[0]).sizes) * _estimate_work(step[1], gpu)
    return total


def _is_mergeable(step: SerializedStep, gpu: GpuProperties) -> bool:
    """Return whether `step` has only small launches of the standard work-group size, which `gpu` can merge."""
    return (
        not isinstance(step, int)
        and _estimate_work([step], gpu) <= MAX_KERNEL_WORK
        and all(
            launch["group_size"] == gpu.group_size
            and (gpu.merges_recurrent_kernels or not launch["is_recurrent"])
            and launch["item_count"] <= MAX_WAVES * GROUPS_PER_UNIT * gpu.cores * gpu.group_size
            and _estimate_work([launch], gpu) <= MAX_MERGED_WORK
            for launch in flatten_steps([step])
        )
    )


def _split_into_segments(
    steps: Sequence[SerializedStep], gpu: GpuProperties, max_arguments: int
) -> Iterator[list[SerializedStep]]:
    """Yield the longest runs of steps that one kernel can hold. A step that cannot be merged is a run by itself."""
    segment: list[SerializedStep] = []
    for step in steps:
        extended = [*segment, step]
        buffers, scalars = _collect_arguments(extended)
        fits = len(buffers) + len(scalars) < max_arguments and _estimate_work(extended, gpu) <= MAX_KERNEL_WORK
        if segment and not (fits and _is_mergeable(segment[-1], gpu) and _is_mergeable(step, gpu)):
            yield segment
            segment = []
        segment.append(step)
    if segment:
        yield segment


def _collect_arguments(steps: Sequence[SerializedStep]) -> tuple[list[Any], list[str]]:
    """Return the distinct buffers of `steps`, and their distinct scalars as JSON, except for loop counters."""
    launches = flatten_steps(steps)
    buffers = dict.fromkeys(buffer for launch in launches for buffer in launch["buffers"])
    scalars = dict.fromkeys(json.dumps(scalar) for launch in launches for scalar in launch["scalars"])
    return list(buffers), [scalar for scalar in scalars if scalar not in _COUNTERS]


_COUNTERS = {json.dumps(index): name for index, name in enumerate(LOOP_COUNTER_NAMES)}  # a symbol table's first IDs


def _format_function(name: str, kernel: Kernel) -> str:
    parameters = ", ".join(["int item", "int thread", "local float *shared", *kernel.parameters])
    return f"STAGE call_{name}({parameters}) {{\n{indent(kernel.body, '  ')}\n}}"


def _list_table_rows(
    segment: Sequence[SerializedStep], branches: Sequence[tuple[int, int]]
) -> Iterator[tuple[int, ...]]:
    """Yield the fields of a `TableRow` for each launch of `segment`, in the order of execution."""
    remaining = iter(branches)
    for step in segment:
        body = [(*next(remaining), launch["item_count"] // launch["group_size"]) for launch in flatten_steps([step])]
        for counters in IterationSpace(*step[0]).list_iterations() if isinstance(step, list | tuple) else [{}]:
            yield from ((*fields, *(counters.get(name, 0) for name in LOOP_COUNTER_NAMES)) for fields in body)


def _format_call(name: str, call_sites: Sequence[Sequence[str]]) -> str:
    """Return one call of the kernel `name` that selects its arguments by call site, so that it is compiled once."""
    arguments = ["item", "thread", "shared"]
    for *others, last in zip(*call_sites, strict=True):
        choices = (f"launch.site == {site} ? {value} : " for site, value in enumerate(others) if value != last)
        arguments.append("".join(choices) + last)
    return f"call_{name}({', '.join(arguments)});"


def _format_branches(calls: Sequence[str], first_branch: int) -> str:
    """Return a binary search for the branch `launch.branch` among `calls`."""
    if len(calls) == 1:
        return calls[0]
    half = len(calls) // 2
    lower, upper = _format_branches(calls[:half], first_branch), _format_branches(calls[half:], first_branch + half)
    return f"if (launch.branch < {first_branch + half}) {{\n{lower}\n}} else {{\n{upper}\n}}"


def _build_launch(
    name: str, segment: Sequence[SerializedStep], kernels: dict[str, Kernel], gpu: GpuProperties, is_whole_phase: bool
) -> tuple[Kernel, str, SerializedLaunch]:
    """Return the persistent kernel for `segment`, its table, and its launch. For a whole phase, it runs a series."""
    launches = flatten_steps(segment)
    buffers, scalars = _collect_arguments(segment)
    scalar_names = _COUNTERS | {scalar: f"s{index}" for index, scalar in enumerate(scalars)}

    call_sites: dict[str, list[list[str]]] = {}  # the arguments of each launch of each kernel
    branches = []  # the index of each launch's kernel, and that of its call site
    for launch in launches:
        arguments = [f"b{buffers.index(buffer)}" for buffer in launch["buffers"]]
        arguments += [*map(str, launch["offsets"]), *(scalar_names[json.dumps(tree)] for tree in launch["scalars"])]
        sites = call_sites.setdefault(launch["name"], [])
        branches.append((list(call_sites).index(launch["name"]), len(sites)))
        sites.append(arguments)
    rows = [f"{{{', '.join(map(str, row))}}}" for row in _list_table_rows(segment, branches)]
    table = f"constant TableRow {name}_launches[] = {{{', '.join(rows)}}};"
    calls = _format_branches([_format_call(callee, sites) for callee, sites in call_sites.items()], 0)
    body = STEP_LOOP.format(launch_count=len(rows), table=f"{name}_launches", branches=calls)
    parameters = ["global volatile uint *grid", *(f"global void *b{index}" for index in range(len(buffers)))]
    series_length = 0
    if is_whole_phase:
        series_length = min(max(int(MAX_KERNEL_WORK // _estimate_work(segment, gpu)), 1), MAX_SERIES_LENGTH)
        parameters.append(SERIES_PARAMETER)
        body = format_series_loop(body, len(scalars))
    else:
        parameters += [f"float s{index}" for index in range(len(scalars))]
    local_floats = max(kernels[launch["name"]].local_floats for launch in launches)
    kernel = Kernel(tuple(parameters), KERNEL_BODY.format(steps=body), gpu.group_size, local_floats)
    resident_threads = GROUPS_PER_UNIT * gpu.cores * gpu.group_size
    return (
        kernel,
        table,
        {
            "name": name,
            "item_count": min(resident_threads, max(launch["item_count"] for launch in launches)),
            "group_size": gpu.group_size,
            "buffers": [GRID_STATE, *buffers],
            "offsets": [],
            "scalars": list(map(json.loads, scalars)),
            "functions": [function for launch in launches for function in launch["functions"]],
            "tilings": {},
            "is_recurrent": any(launch["is_recurrent"] for launch in launches),
            "series_length": series_length,
        },
    )
