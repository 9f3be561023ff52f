"""Plans for 16 cores divide each large job among all of them, which changes no result."""

import math

import numpy as np
import pytest

from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.plan import Plan
from leafsolve.net.net import Net
from leafsolve.net.trace import TrainingTrace
from leafsolve.ops import DType, Graph, Tensor, axes
from leafsolve.tools.dry_run import NullBackend
from leafsolve.tools.init.writer import build_config
from leafsolve.training.job import Job
from tests.compiler.helpers import create_backend

CORE_COUNT = 16
TARGET = CpuTarget(cores=CORE_COUNT)


def create_texts(generator):
    words = ["".join(letters) for letters in generator.choice(list("abcdefgh"), (500, 5))]
    texts = [" ".join(generator.choice(words, generator.integers(300, 500))) for _ in range(200)]
    return {"text": texts, "label": generator.choice(["a", "b"], len(texts))}


def create_table(generator):
    columns = {f"x{index}": generator.normal(size=6000).round(3) for index in range(8)}
    return columns | {"label": generator.choice(["a", "b"], 6000)}


def create_images(generator):
    return {"data": generator.integers(256, size=(300, 3, 28, 28), dtype=np.uint8), "label": np.arange(300) % 3}


def count_busy_cores(sequence):
    return sequence.item_count / math.ceil(sequence.item_count / CORE_COUNT)


@pytest.mark.parametrize("create_data", [create_texts, create_table, create_images])
def test_default_nets_keep_the_cores_busy(create_data):
    import pandas as pd

    data, options = create_data(np.random.default_rng(0)), {}
    if "data" not in data:
        data, options = pd.DataFrame(data), {"target": "label"}
    job = Job(build_config(data, options, "classes"))
    net = Net.from_graph(job.graph, NullBackend())
    job.config.solver.init(net)
    plan = Plan([TrainingTrace(net.graph).ops + job.config.solver.static_ops], TARGET)
    total_cycles = elapsed_cycles = 0
    for sequence in (sequence for launch in plan.launches for sequence in launch.sequences):
        cycles = sum(function.cycles for function in sequence.functions)
        if TARGET.choose_item_count(cycles) >= CORE_COUNT:
            assert count_busy_cores(sequence) >= 12, [function.label for function in sequence.functions]
        total_cycles += cycles
        elapsed_cycles += cycles / count_busy_cores(sequence)
    assert total_cycles / elapsed_cycles > 12


@pytest.mark.parametrize("column_count", [1, 21, 64])
def test_a_partitioned_scatter_adds_in_order(column_count):
    generator = np.random.default_rng(0)
    position_count, row_count = 2**16, 301
    indices = generator.zipf(1.3, position_count) % (row_count + 5)  # some are out of bounds
    values = generator.standard_normal((position_count, column_count), np.float32)
    index_tensor = Tensor.row_major(indices.shape, dtype=DType.INT32, persistent=True)
    value_tensor, sums = (Tensor.row_major((size, column_count), persistent=True) for size in (len(values), row_count))
    graph = Graph()
    position, column = axes(values.shape)
    target = sums.at(index_tensor[position], column)
    graph.store([position, column], (target, value_tensor[position, column]), ordered=[position])
    (launch,) = Plan([graph.ops], TARGET).launches
    assert launch.item_count > math.ceil(column_count / TARGET.lanes)

    backend = create_backend(TARGET)
    backend.write(index_tensor, indices)
    backend.write(value_tensor, values)
    backend.compile(graph.ops)[0]()
    expected = np.zeros((row_count + 5, column_count), np.float32)
    np.add.at(expected, indices, values)
    np.testing.assert_array_equal(backend.read(sums), expected[:row_count])
