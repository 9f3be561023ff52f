"""Splits a large plan into programs that are compiled in parallel and cached separately.

A part's source follows from the content of its kernels, never from their position in the plan. So a change to one
layer leaves most other parts as they were.

PoCL generates code for each kernel separately, with all the functions that it calls. So CPU kernels that share
functions are merged into a dispatch kernel, whose last offset selects one of them.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent
from typing import NamedTuple

from leafsolve.compiler.launch import Kernel
from leafsolve.compiler.serialized_plan import SerializedLaunch, SerializedPlan, list_launches
from leafsolve.compiler.target import Target

# Sizes are those of the functions' source, which predicts the time to compile them.
MIN_SPLIT_BYTES = 32_000  # of a plan, counting a function once for each kernel that calls it
MEAN_PART_BYTES = 64_000
MAX_GROUP_BYTES = 96_000
MIN_SHARED_BYTES = 1_000  # a smaller function is compiled again for each kernel
FUNCTION_NAME = re.compile(r"stage\d+")
FUNCTION_START = "\n\nSTAGE "


class Signature(NamedTuple):
    """The parameter counts of a kernel."""

    buffer_count: int
    offset_count: int
    scalar_count: int


class Part(NamedTuple):
    source: str
    dispatch_kernels: dict[str, Signature]  # the last offset of each is its selector


class EntryPoint(NamedTuple):
    """Where a kernel of the plan is."""

    part_index: int
    name: str
    signature: Signature | None = None  # of a dispatch kernel
    selector: int = 0

    def adapt_launch(self, launch: SerializedLaunch) -> SerializedLaunch:
        """Return `launch` with the name and the arguments of this entry point."""
        if not self.signature:
            return launch | {"name": self.name}
        buffers, offsets = launch["buffers"], launch["offsets"]
        return launch | {
            "name": self.name,
            "buffers": buffers + buffers[:1] * (self.signature.buffer_count - len(buffers)),
            "offsets": [*offsets, *[0] * (self.signature.offset_count - 1 - len(offsets)), self.selector],
        }


@dataclass(frozen=True, order=True)
class _Group:
    """Kernels that stay in one part."""

    digests: tuple[bytes, ...]  # of each kernel's content, sorted
    names: tuple[str, ...]
    functions: frozenset[str]
    signature: Signature  # of their dispatch kernel

    def merge(self, other: "_Group") -> "_Group":
        members = sorted(zip(self.digests + other.digests, self.names + other.names, strict=True))
        digests, names = zip(*members, strict=True)
        signature = Signature(*map(max, self.signature, other.signature))
        return _Group(digests, names, self.functions | other.functions, signature)


def split_plan(plan: SerializedPlan, target: Target, merges_kernels: bool) -> tuple[list[Part], dict[str, EntryPoint]]:
    """Return the parts of `plan`, and the entry point of each of its kernels. A small plan is one part."""
    preamble, *definitions = plan["library"].split(FUNCTION_START)
    functions = {name: f"({code}" for name, _, code in (definition.partition("(") for definition in definitions)}
    kernels = {name: Kernel(*fields) for name, fields in plan["kernels"].items()}
    calls = {name: FUNCTION_NAME.findall(kernel.body) for name, kernel in kernels.items()}
    launches = {launch["name"]: launch for launch in list_launches(plan)}
    is_persistent = not all(map(FUNCTION_NAME.fullmatch, functions))  # such a kernel has functions that call others
    is_divisible = len(kernels) > 1 and not is_persistent and not any(one["series_length"] for one in launches.values())
    if not is_divisible or sum(_count_bytes(set(names), functions) for names in calls.values()) < MIN_SPLIT_BYTES:
        return keep_whole(plan, target)

    groups = [_create_group(launches[name], kernel, functions) for name, kernel in kernels.items()]
    if merges_kernels:
        groups = _merge_groups(groups, functions, target.max_arguments)
    parts: list[Part] = []
    entry_points: dict[str, EntryPoint] = {}
    for part_groups in _partition_groups(groups, functions):
        used_functions = dict.fromkeys(call for group in part_groups for name in group.names for call in calls[name])
        local_names = {name: f"stage{index}" for index, name in enumerate(used_functions)}
        library = [f"{local_name}{functions[name]}" for name, local_name in local_names.items()]
        part_kernels: dict[str, Kernel] = {}
        signatures: dict[str, Signature] = {}
        for index, group in enumerate(part_groups):
            name, members = f"kernel{index}", [_rename_calls(kernels[name], local_names) for name in group.names]
            if merges_kernels and sum(group.signature) <= target.max_arguments:
                signatures[name] = group.signature
                dispatch_function, part_kernels[name] = _build_dispatch_kernel(name, members, group.signature)
                library.append(dispatch_function)
            else:
                (part_kernels[name],) = members
            for selector, member_name in enumerate(group.names):
                entry_points[member_name] = EntryPoint(len(parts), name, signatures.get(name), selector)
        parts.append(Part(target.format_program(FUNCTION_START.join([preamble, *library]), part_kernels), signatures))
    return parts, entry_points


def keep_whole(plan: SerializedPlan, target: Target) -> tuple[list[Part], dict[str, EntryPoint]]:
    """Return `plan` as a single part, in the form of `split_plan`."""
    source = target.format_program(plan["library"], plan["kernels"])
    return [Part(source, {})], {name: EntryPoint(0, name) for name in plan["kernels"]}


def _count_bytes(names: Iterable[str], functions: Mapping[str, str]) -> int:
    return sum(len(functions[name]) for name in names)


def _rename_calls(kernel: Kernel, replacements: Mapping[str, str]) -> Kernel:
    return kernel._replace(body=FUNCTION_NAME.sub(lambda match: replacements[match[0]], kernel.body))


def _create_group(launch: SerializedLaunch, kernel: Kernel, functions: Mapping[str, str]) -> _Group:
    content = [*kernel.parameters, _rename_calls(kernel, functions).body, f"{kernel.group_size} {kernel.local_floats}"]
    digest = hashlib.sha256("\n".join(content).encode()).digest()
    signature = Signature(len(launch["buffers"]), len(launch["offsets"]) + 1, len(launch["scalars"]))
    return _Group((digest,), (launch["name"],), frozenset(FUNCTION_NAME.findall(kernel.body)), signature)


def _merge_groups(groups: Sequence[_Group], functions: Mapping[str, str], max_arguments: int) -> list[_Group]:
    """Merge the single kernels in `groups` that share functions, starting with the largest function."""
    group_of = {group.names[0]: group for group in sorted(groups)}
    callers = defaultdict(list)
    for name, group in group_of.items():
        for function in group.functions:
            if len(functions[function]) >= MIN_SHARED_BYTES:
                # The host sets scalars at every step, so no launch is padded with any.
                callers[functions[function], group.signature.scalar_count].append(name)
    for key in sorted(callers, key=lambda key: (-len(key[0]), key)):
        first_name, *other_names = callers[key]
        for name in other_names:
            if group_of[name] is group_of[first_name]:
                continue
            merged = group_of[first_name].merge(group_of[name])
            if _count_bytes(merged.functions, functions) <= MAX_GROUP_BYTES and sum(merged.signature) <= max_arguments:
                group_of |= dict.fromkeys(merged.names, merged)
    return list(dict.fromkeys(group_of.values()))


def _partition_groups(groups: Iterable[_Group], functions: Mapping[str, str]) -> Iterator[list[_Group]]:
    """Yield the groups of each part. A group ends its part with a probability that is proportional to its size."""
    part: list[_Group] = []
    for group in sorted(groups):
        size = _count_bytes(group.functions, functions)
        if size > MEAN_PART_BYTES / 2:
            yield [group]
            continue
        part.append(group)
        if size > MEAN_PART_BYTES * group.digests[0][-1] / 256:
            yield part
            part = []
    if part:
        yield part


def _build_dispatch_kernel(name: str, kernels: Sequence[Kernel], signature: Signature) -> tuple[str, Kernel]:
    """Return the function that selects among the CPU `kernels`, and the kernel that calls it.

    The branches are in a function of their own, since PoCL's passes over a kernel may fail on as many.
    """
    buffers = [f"p{index}" for index in range(signature.buffer_count)]
    offsets = [*(f"o{index}" for index in range(signature.offset_count - 1)), "selector"]
    scalars = [f"s{index}" for index in range(signature.scalar_count)]
    parameters = (
        *(f"global void *{buffer}" for buffer in buffers),
        *(f"ulong {offset}" for offset in offsets),
        *(f"float {scalar}" for scalar in scalars),
    )
    lines = []
    for selector, kernel in enumerate(kernels):
        pointers = (parameter for parameter in kernel.parameters if "*" in parameter)
        casts = [f"{pointer} = {buffer};" for pointer, buffer in zip(pointers, buffers, strict=False)]
        body = "\n".join([*casts, kernel.body.replace("get_global_id(0)", "global_id"), "return;"])
        lines += [f"if (selector == {selector}) {{", indent(body, "  "), "}"]
    function_body = indent("\n".join(lines), "  ")
    function = f"dispatch_{name}(idx global_id, {', '.join(parameters)}) {{\n{function_body}\n}}"
    call = f"dispatch_{name}(get_global_id(0), {', '.join([*buffers, *offsets, *scalars])});"
    return function, Kernel(parameters, call, 0, 0)
