"""Repeated layers share generated code, and the plan is the same as without the cache."""

import pytest

from leafsolve.compiler import function_cache
from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.plan import Plan
from leafsolve.compiler.serialized_plan import _serialize_plan
from leafsolve.compiler.symbol_table import SymbolTable
from tests.compiler.deep_nets import CONVOLUTION_BLOCK, TRANSFORMER_BLOCK, trace_training_step
from tests.helpers import record_calls


@pytest.mark.parametrize("target", [CpuTarget(), GpuTarget(max_group_size=256)], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("block", "shape"), [(CONVOLUTION_BLOCK, (16, 8, 8)), (TRANSFORMER_BLOCK, (16, 8))])
def test_plan_equals_the_uncached_plan(block, shape, target, monkeypatch):
    phases = [trace_training_step([block] * 3, shape)]
    hits = record_calls(monkeypatch, function_cache, "_rebind_functions")
    plan = _serialize_plan(Plan(phases, target), SymbolTable(phases))
    assert hits
    monkeypatch.setattr(Plan, "__init__", Plan.__init__.__wrapped__)
    hits.clear()
    assert plan == _serialize_plan(Plan(phases, target), SymbolTable(phases))
    assert not hits
