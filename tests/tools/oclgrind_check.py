"""Run under Oclgrind with a kernel family: prints the largest error of small layers and solvers."""

import sys
from dataclasses import replace
from unittest.mock import Mock

from leafsolve.compiler.cpu import fusion_groups, properties, winograd
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.opencl.devices import open_backend
from leafsolve.opencl.runner import PlanRunner
from leafsolve.tools.doctor.examples import CRITERION_EXAMPLES, LAYER_EXAMPLES, make_example
from leafsolve.tools.doctor.self_test import measure_errors


def main(kernels):
    properties.LAUNCH_CYCLES = fusion_groups.LAUNCH_CYCLES = 64  # so that even small cases use several work-items
    winograd.MAX_COST_RATIO = 100
    winograd._WinogradBuilder = Mock(wraps=winograd._WinogradBuilder)
    plans, bind_plan = [], PlanRunner.bind_plan
    PlanRunner.bind_plan = lambda runner, plan, *arguments: plans.append(plan) or bind_plan(runner, plan, *arguments)
    backend = open_backend("oclgrind", kernels)
    backend.target = replace(backend.target, cores=3)
    examples = [example for example in LAYER_EXAMPLES if example.arrays["data"].size < 1000]
    examples += [*CRITERION_EXAMPLES, make_example("Linear", (9, 300), num_output=5), make_example("Softmax", (2, 200))]
    print(max(error for _, error in measure_errors(backend, examples, ["Adam", "LAMB", "Muon", "LBFGS"])))
    if kernels == "gpu":
        assert any(KernelFeature.RECURRENT_KERNELS in plan["features"] for plan in plans)
    else:
        assert winograd._WinogradBuilder.called
        assert any("for (slice" in backend.format_source(plan) for plan in plans)


if __name__ == "__main__":
    main(sys.argv[1])
