"""Programs build without PoCL's header, and compute the same bits as with it."""

import numpy as np
import pyopencl as cl
import pytest

from leafsolve.compiler.plan import Plan
from leafsolve.compiler.syntax import upcast
from leafsolve.opencl import pocl_builtins
from leafsolve.opencl.devices import open_backend
from leafsolve.opencl.program_cache import BUILD_OPTIONS, can_skip_header
from leafsolve.ops import DType
from tests.compiler.deep_nets import TRANSFORMER_BLOCK, trace_training_step


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_generated_kernels_call_only_known_functions(kernels):
    ops = trace_training_step([TRANSFORMER_BLOCK], (16, 8))
    source, _ = Plan([ops], open_backend("cpu", kernels).target).generate_source()
    assert pocl_builtins.declare_builtins(source)


def test_program_with_an_unknown_function_is_built_with_the_header(capfd):
    source = "kernel void run(global float *x) { if (hypot(x[0], x[1])) { x[0] = 1.0f; } }"
    assert pocl_builtins.declare_builtins(source) is None
    assert open_backend("cpu").build_program(source).kernel_names == "run"
    assert not capfd.readouterr().err


def test_declarations_select_the_overloads_of_the_header():
    queue = open_backend("cpu").queue
    if not can_skip_header(queue.device):
        pytest.skip("only PoCL 7 builds without its header")
    values = [
        f"convert_float4({name}({', '.join('x' * template.partition('{0}')[2].count('float'))}))"
        for name, template in pocl_builtins.MATH_TEMPLATES.items()
    ]
    values += [f"convert_float4(convert_{element}4_sat(x * 300.0f))" for element in ("uchar", "short", "int")]
    values += ["convert_float4(vload4(0, (global const ushort *)y))"]
    stores = "".join(f"vstore4({value}, {row}, y);" for row, value in enumerate(values, 1))
    source = f"kernel void run(global float *y) {{ float4 x = vload4(0, y); {stores} }}"

    def run_program(source, *options):
        array = np.tile(np.float32([-1.5, 0.3, 0.9, 7.0]), 1 + len(values))
        buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)
        cl.Program(queue.context, source).build([*BUILD_OPTIONS, *options]).run(queue, (1,), (1,), buffer)
        cl.enqueue_copy(queue, array, buffer)
        return array

    actual = run_program(pocl_builtins.declare_builtins(source) + source, pocl_builtins.SKIP_HEADER_OPTION)
    np.testing.assert_array_equal(actual, run_program(source))


def test_float16_variable_is_converted_without_compiler_errors(capfd):
    value = upcast(4, "bits", DType.FLOAT16)
    source = f"kernel void run(global ushort4 *x, global float4 *y) {{ ushort4 bits = *x; *y = {value}; }}"
    assert open_backend("cpu").build_program(source).kernel_names == "run"
    assert not capfd.readouterr().err
