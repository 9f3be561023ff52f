"""Compiles a net's GPU kernels for AMD, NVIDIA and Intel without a GPU, and reports spills and the instruction mix.

It needs Debian's clang-15, rocm-device-libs, libclc-15 and intel-opencl-icd, and ptxas from the `dev` extra.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import leafsolve
from benchmarks.harness import print_header, print_row
from benchmarks.nets import CASES
from leafsolve.compiler.gpu.persistent import merge_launches
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.plan import Plan
from leafsolve.compiler.serialized_plan import get_serialized_plan
from leafsolve.compiler.symbol_table import SymbolTable
from leafsolve.net.trace import TrainingTrace
from leafsolve.opencl.self_tests import build_grid_barrier_test
from leafsolve.ops import ReferenceBackend
from leafsolve.solvers import ISolver

CLANG = ["clang-15", "-x", "cl", "-cl-std=CL1.2", "-w", "-O3", "-S", "-o", "-", "-"]
MIN_MATMUL_FMAS = 64  # in one iteration of a kernel's loop

# What `create_target` returns for a Radeon RX 6900 XT, an A100 and an Iris Xe.
DEFAULT_TARGET = GpuTarget(cores=80, max_group_size=256, registers=180, lanes=64)
NVIDIA_TARGET = GpuTarget(cores=108, max_group_size=256, registers=255, local_floats=12288, tensor_cores=True)
INTEL_TARGET = GpuTarget(cores=96, max_group_size=256, registers=128, lanes=8)


class KernelReport(NamedTuple):
    """`instructions` counts the loop with the most multiply-adds for AMD, and the whole kernel for NVIDIA."""

    name: str
    has_spills: bool
    has_calls: bool
    instructions: Counter

    def count_instructions(self, pattern):
        return sum(count for name, count in self.instructions.items() if re.match(pattern, name))

    @property
    def fma_count(self):
        return self.count_instructions("v_fmac?_f32")


def build_step_plan(case, target=DEFAULT_TARGET, precision="float32"):
    """Return the plan of one training step of a benchmark case, including the solver's update."""
    config, shapes = case.config(None), {"data": (case.batch, *case.sample), "label": (case.batch, *case.label_shape)}
    net = leafsolve.Net(config["net"], shapes, backend=ReferenceBackend(), precision=precision)
    solver = ISolver.from_config(config["solver"])
    solver.init(net)
    return Plan([TrainingTrace(net.graph).ops + solver.trace_update()], target)


def run_compiler(command, file_name, source):
    """Run `command` in a temporary directory that holds `source` as `file_name`, and return its output."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, file_name).write_text(source)
        return subprocess.check_output(command, cwd=directory, stderr=subprocess.STDOUT, text=True)


def count_loop_instructions(assembly):
    """Return the instruction counts of each innermost loop in a kernel's AMD assembly."""
    loops, header = defaultdict(Counter), None
    for line in assembly.splitlines():
        if block := re.match(r"\.L(BB\w+):|; %bb", line):
            enclosing_loop = re.search(r"in Loop: Header=(\w+)", line)
            header = enclosing_loop[1] if enclosing_loop else block[1] if "Loop" in line else None
        elif header and (instruction := re.match(r"\t([a-z]\w+)", line)):
            loops[header][instruction[1]] += 1
    return list(loops.values())


def compile_for_amd(source):
    libraries = next(Path("/usr/lib").glob("*/amdgcn/bitcode"))
    options = ["-target", "amdgcn-amd-amdhsa", "-mcpu=gfx1030", f"--rocm-device-lib-path={libraries}"]
    assembly = subprocess.check_output([*CLANG, *options], input=source, text=True)
    for name, code, scratch_bytes in re.findall(r"(?ms)^(kernel\d+):(.*?)^; ScratchSize: (\d+)", assembly):
        loops = [Counter(), *count_loop_instructions(code)]
        reports = [KernelReport(name, scratch_bytes != "0", "s_swappc" in code, loop) for loop in loops]
        yield max(reports, key=lambda report: report.fma_count)


def compile_for_nvidia(source):
    """Compile for Ampere. ptxas also rejects any inline PTX that it cannot assemble."""
    options = ["-target", "nvptx64-nvidia-nvcl", "-march=sm_80", "-Xclang", "-target-feature", "-Xclang", "+ptx70"]
    options += [
        "-D__NV_CL_C_VERSION=120",
        "-Xclang",
        "-mlink-builtin-bitcode",
        "-Xclang",
        "/usr/lib/clc/nvptx64--nvidiacl.bc",
    ]
    ptx = subprocess.check_output([*CLANG, *options], input=source, text=True)
    ptxas = Path(find_spec("nvidia.cuda_nvcc").submodule_search_locations[0], "bin", "ptxas")
    log = run_compiler([ptxas, "-v", "-arch=sm_80", "step.ptx"], "step.ptx", ptx)
    stack_bytes = dict(re.findall(r"Function properties for (\w+)\s+(\d+) bytes stack", log))
    for name, code in re.findall(r"(?ms)\.entry (\w+)\((.*?)^}", ptx):
        instructions = Counter(re.findall(r"(?m)^\t([a-z]\w+)", code))
        yield KernelReport(name, stack_bytes[name] != "0", "call" in instructions, instructions)


def compile_for_intel(source):
    """Compile for Tiger Lake. ocloc reports spills only."""
    options = "-cl-denorms-are-zero" + " -cl-std=CL3.0" * ("memory_scope_device" in source)
    command = ["ocloc", "compile", "-file", "step.cl", "-device", "tgllp", "-options", options]
    spilling_kernels = re.findall(r"kernel (\w+) .*spilled", run_compiler(command, "step.cl", source))
    for name in re.findall(r"kernel void (\w+)", source):
        yield KernelReport(name, name in spilling_kernels, False, Counter())


BUILDS = {
    "AMD": (compile_for_amd, DEFAULT_TARGET, "float32"),
    "Intel": (compile_for_intel, INTEL_TARGET, "float32"),
    "NVIDIA": (compile_for_nvidia, NVIDIA_TARGET, "float32"),
    "NVIDIA mixed": (compile_for_nvidia, NVIDIA_TARGET, "mixed"),
    "NVIDIA bfloat16": (compile_for_nvidia, NVIDIA_TARGET, "bfloat16"),
}


def compile_persistent_kernel():
    """Compile the grid barrier with each vendor's memory fence. A compiler's error raises."""
    ops, _ = build_grid_barrier_test(1024)
    for compile_source, target, precision in BUILDS.values():
        if precision == "float32":
            plan = merge_launches(get_serialized_plan([ops], SymbolTable([ops]), target, False), target, 128)
            list(compile_source(target.format_program(plan["library"], plan["kernels"])))


def report_case(name):
    """Print the row of one benchmark case, and return whether no kernel spills or calls a function."""
    launch_counts, futures = {}, {}
    with ThreadPoolExecutor() as pool:
        for build, (compile_source, target, precision) in BUILDS.items():
            source, kernel_names = build_step_plan(CASES[name], target, precision).generate_source()
            launch_counts[build] = len(kernel_names)
            futures[build] = pool.submit(list, compile_source(source))
    reports = {build: future.result() for build, future in futures.items()}
    assert any(report.instructions["mma"] for report in reports["NVIDIA bfloat16"])
    failures = [
        f"{build} {report.name}"
        for build in BUILDS
        for report in reports[build]
        if report.has_spills or report.has_calls
    ]
    matmuls = [report for report in reports["AMD"] if report.fma_count >= MIN_MATMUL_FMAS]

    def get_median_fmas_per(pattern):
        return statistics.median(report.fma_count / max(report.count_instructions(pattern), 1) for report in matmuls)

    print_row(
        name,
        launch_counts["AMD"],
        len(matmuls),
        int(statistics.median(report.fma_count for report in matmuls)),
        f"{get_median_fmas_per('v_'):.0%}",
        get_median_fmas_per("ds_read"),
        ", ".join(failures) or "none",
    )
    return not failures


def main(names):
    """Return whether no kernel of the cases `names` spills or calls a function."""
    print_header(
        "Net",
        "Launches",
        "Matmul kernels",
        "Multiply-adds in the loop",
        "Of vector instructions",
        "For each local read",
        "Spills and calls",
    )
    compile_persistent_kernel()
    results = [report_case(name) for name in names]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or CASES))
