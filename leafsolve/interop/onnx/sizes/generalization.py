"""Merges the programs that were lowered at several sizes into one that computes its sizes at run time."""

from collections.abc import Sequence

import numpy as np

from leafsolve.interop.onnx.graph import Constant, OnnxGraph
from leafsolve.interop.onnx.lowering.programs import LoweredProgram
from leafsolve.interop.onnx.sizes.formulas import SizeDependenceError, SizeEmitter, SizeFitter


def _are_equal(a: Constant, b: Constant) -> bool:
    return a.dtype == b.dtype and (a.value is b.value or np.array_equal(a.value, b.value, equal_nan=True))


class GeneralProgram:
    """The common form of `programs`, each for its entry of `sizes`. The first has the greatest sequence length.

    Raises `SizeDependenceError` unless they have the same nodes, and each constant is a formula of the sizes.
    `period` is as in `SizeFitter`.
    """

    def __init__(self, programs: Sequence[LoweredProgram], sizes: Sequence[Sequence[int]], period: int = 1) -> None:
        self._program = first = programs[0]
        graphs = [program.graph for program in programs]
        for graph, inputs, outputs in programs[1:]:
            if (graph.nodes, inputs, outputs) != (first.graph.nodes, first.inputs, first.outputs):
                raise SizeDependenceError
        fitter = SizeFitter(sizes, period)
        self._formulas = {
            name: fitter.fit_constant([graph.constants[name] for graph in graphs])
            for name, constant in first.graph.constants.items()
            if not all(_are_equal(constant, graph.constants[name]) for graph in graphs)
        }
        self._aliases = {
            name: source for name, source in first.graph.aliases.items() if all(name in x.aliases for x in graphs)
        }
        self.has_tables = fitter.has_tables

    def emit_nodes(self, graph: OnnxGraph, inputs: Sequence[str], size_values: Sequence[str]) -> list[str]:
        """Add the program to `graph`, and return its outputs. Each of `size_values` is an int64 vector of one size."""
        program, emitter = self._program, SizeEmitter(graph, size_values)
        for name, formula in self._formulas.items():
            graph.add_alias(name, formula(emitter))
        for name, value in zip(program.inputs, inputs, strict=True):
            graph.add_alias(name, value)
        graph.constants |= {name: x for name, x in program.graph.constants.items() if name not in self._formulas}
        graph.aliases |= self._aliases
        graph.nodes += program.graph.nodes
        return program.outputs
