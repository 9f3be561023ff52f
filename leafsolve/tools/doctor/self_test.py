"""Compares every layer and solver on a device with the float64 reference. As a program, it prints JSON lines."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from leafsolve.base.errors import DeviceError
from leafsolve.net.net import Net
from leafsolve.net.probe import Arrays, run_layers
from leafsolve.opencl.devices import list_devices, open_backend
from leafsolve.ops import Backend, DType, Graph, ReferenceBackend, Tensor
from leafsolve.solvers import ISolver
from leafsolve.tools.doctor.examples import CRITERION_EXAMPLES, LAYER_EXAMPLES, Example, make_example, make_indices

TOLERANCE = 1e-3
BFLOAT16_SLACK = 10  # times the tolerance, since a sum may round the other way
LARGE_EXAMPLES = [  # large enough for every kernel template
    make_example("Linear", (70, 1100), num_output=90),
    make_example("Convolution", (16, 24, 16, 16), num_output=32, kernel_size=3, pad=1),
    make_example("BatchNorm", (16, 24, 32, 32)),
    make_example("Softmax", (70, 1100)),
    make_example("Embedding", make_indices(300, 8, 40), num_embeddings=900, num_output=12),
]
BFLOAT16_EXAMPLES = LARGE_EXAMPLES[:2]


def run_solver(backend: Backend, solver_type: str) -> Arrays:
    """Return the change of a small net's weights over three updates.

    The options avoid what rounding would decide: a line search, and an eigenbasis for the weight's longer side.
    """
    generator = np.random.default_rng(0)
    batch = {"data": generator.standard_normal((8, 20)), "label": generator.standard_normal((8, 5))}
    shapes = {name: array.shape for name, array in batch.items()}
    net = Net([{"type": "Linear", "num_output": 5}, {"type": "Huber"}], shapes, backend=backend)
    inner = {"type": "Momentum", "base_lr": 0.1}
    options: dict[str, object] = {"base_lr": 0.1, "weight_decay": 0.1, "clip_gradients": 0.5, "line_search": "none"}
    options |= {"solver": inner, "solvers": {"matrices": inner, "rest": inner}, "max_precond_dim": 5}
    fields = ISolver.get_registry()[solver_type.lower()].get_fields()
    applicable = {name: value for name, value in options.items() if name in fields}
    solver = ISolver.from_config({"type": solver_type} | applicable)
    solver.init(net)
    weight = net.learnable_weights_data()[0]
    initial = weight.numpy()
    for iteration in range(3):
        net.forward(**batch)
        net.backward()
        solver.compute_update(net, iteration)
    return {"change": weight.numpy() - initial}


def run_storage(backend: Backend, dtype: DType) -> Arrays:
    """Return the rounding errors of storing numbers as `dtype`, some of which are out of its range."""
    graph = Graph()
    x = Tensor.constant(np.linspace(-40, 300, 37, dtype=np.float32))
    stored = graph.map(x.shape, x.at, dtype=dtype)
    result = x.create_like(persistent=True)
    graph.fill(result, lambda index: stored[index] - x[index])
    backend.compile(graph.ops)[0]()
    return {"rounding": backend.read(result)}


def run_example(backend: Backend, example: Example, precision: str = "float32") -> Arrays:
    config, arrays = example
    return run_layers(backend, [config], arrays, precision=precision)[0]


def measure_errors(
    backend: Backend, examples: Sequence[Example], solvers: Sequence[str], bfloat16_examples: Sequence[Example] = ()
) -> Iterator[tuple[str, float]]:
    """Yield the name of each test, and its largest error relative to the largest expected value."""

    def measure_error(run: Callable[[Backend], Arrays]) -> float:
        actual, expected = run(backend), run(ReferenceBackend())
        errors = [
            np.abs(actual[name] - array).max() / max(np.abs(array).max(), 1e-2) for name, array in expected.items()
        ]
        return float(np.max(errors))

    for example in examples:
        yield f"layer {example[0]['type']}", measure_error(partial(run_example, example=example))
    for example in bfloat16_examples:
        error = measure_error(partial(run_example, example=example, precision="bfloat16"))
        yield f"layer {example[0]['type']} in bfloat16", error / BFLOAT16_SLACK
    for dtype in DType:
        yield f"storage as {dtype}", measure_error(partial(run_storage, dtype=dtype))
    for solver_type in solvers:
        yield f"solver {solver_type}", measure_error(partial(run_solver, solver_type=solver_type))


def main(device: str, kernels: str) -> None:
    examples = LAYER_EXAMPLES + CRITERION_EXAMPLES + LARGE_EXAMPLES
    solvers = [solver_class.__name__ for solver_class in ISolver.get_registry().values()]
    try:
        backend = open_backend(device, kernels)
        backend.verify_kernels = False  # a fallback would hide what this must report
        header = {
            "device": backend.name,
            "platforms": [listed.platform.name for listed in list_devices()],
            "test_count": len(examples) + len(BFLOAT16_EXAMPLES) + len(DType) + len(solvers),
        }
        print(json.dumps(header), flush=True)
        for name, error in measure_errors(backend, examples, solvers, BFLOAT16_EXAMPLES):
            print(json.dumps({"name": name, "error": error}), flush=True)
    except DeviceError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
