"""Exported models in ONNX Runtime, against `predict`."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import leafsolve
from leafsolve import InputError, Model, Net
from leafsolve.interop.onnx.lowering.fused_layers import FUSED_LAYERS
from leafsolve.layers import GRU, LayerNorm, NumpyLayer
from leafsolve.ops import ReferenceBackend
from tests.data.tables.helpers import CUSTOMER_ROWS, make_customer_config, write_customers
from tests.helpers import MLP, ROOT, make_config
from tests.interop.onnx.export_helpers import assert_exports, create_model, export_session, sample_normal
from tests.layer_cases import LAYER_CASES


def export_and_run(model, arrays):
    return export_session(model).run(None, arrays)[0]


def define_documented_layers():
    """Return the layer classes of the guides to plug-ins, by name."""
    namespace = {"__name__": __name__}
    for page in ("custom-layers.md", "sublayers.md"):
        for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
            if re.search("^class ", block, re.MULTILINE):
                exec(block, namespace)
    return {name: x for name, x in namespace.items() if isinstance(x, type) and x.__module__ == __name__}


@pytest.mark.parametrize(("config", "arrays"), LAYER_CASES)
def test_every_layer_runs_at_another_batch_size(config, arrays):
    net = Net([config], {name: (1, *array.shape[1:]) for name, array in arrays.items()}, backend=ReferenceBackend())
    for array in net.table.get_arrays().values():
        array.assign(np.random.default_rng(0).uniform(0.1, 1, array.shape))
    index_names = dict(net.graph.index_constraints)
    feeds = {name: array if name in index_names else np.float32(array) for name, array in arrays.items()}
    np.testing.assert_allclose(export_and_run(Model(net), feeds), net.predict(**arrays), rtol=1e-4, atol=1e-5)


def test_every_documented_plugin_runs_at_other_sizes():
    classes = {name: x for name, x in define_documented_layers().items() if not issubclass(x, NumpyLayer)}
    adapters = {"*.[qv]_proj": {"type": "LowRank", "rank": 3}}
    cases = {
        "Snake": [{"type": "Snake"}],
        "Cosine": [{"type": "Reduce", "axes": 2}, {"type": "Cosine", "num_output": 3}],
        "GramMatrix": [{"type": "GramMatrix"}],
        "CausalAttention": [{"type": "CausalAttention"}],
        "Leaky": [{"type": "Leaky"}],
        "Reversal": [{"type": "Reversal"}],
        "LogCosh": [{"type": "TanH"}, {"type": "LogCosh", "inputs": ["tanh1", "data"]}],
        "LowRank": [{"type": "Transformer", "num_heads": 2, "sublayers": adapters}],
    }
    assert cases.keys() == classes.keys()
    for layers in cases.values():
        session = assert_exports(layers, [(3, 6, 5), (1, 6, 1), (2, 6, 9)])
        assert session.get_inputs()[0].shape == ["rows", 6, "length"]


def list_operators():
    return {node.op_type for node in onnx.load("model.onnx").graph.node}


def test_fused_operator_does_not_replace_a_subclass():
    class NegatedNorm(LayerNorm):
        def emit(self, tape, x, **weights):
            return tape.elementwise(np.negative, super().emit(tape, x, **weights))

    class DampedGRU(GRU):
        def compute_cell(self, gates, *states):
            return [0.5 * state for state in super().compute_cell(gates, *states)]

    shapes = [(2, 4, 6), (1, 4, 1), (3, 4, 7)]
    assert_exports([LayerNorm(over="channels"), GRU(num_output=3)], shapes)
    assert {"LayerNormalization", "GRU"} <= list_operators()
    assert_exports([NegatedNorm(over="channels"), DampedGRU(num_output=3, bidirectional=True)], shapes)
    assert {"LayerNormalization", "GRU", "Loop"} & list_operators() == {"Loop"}


def test_fused_operator_does_not_ignore_an_option(monkeypatch):
    monkeypatch.setitem(FUSED_LAYERS, LayerNorm, FUSED_LAYERS[LayerNorm]._replace(options=()))
    model = create_model([LayerNorm(eps=2)], data=(2, 4))
    x = sample_normal((3, 4))
    np.testing.assert_allclose(export_and_run(model, {"data": x}), model.predict(x), atol=1e-5)
    assert "LayerNormalization" not in list_operators()


def test_elementwise_plugin_is_exported_with_scaling_and_cropping():
    images = np.random.default_rng(0).integers(256, size=(9, 3, 7, 6), dtype=np.uint8)
    data = {"train": (images, np.arange(9) % 4), "mean": [9, 99, 200], "std": 0.3, "augment": {"crop": [4, 3]}}
    config = make_config(plugins=[ROOT / "configs/custom_layers.py"], data=data, net=[{"type": "Snake"}, *MLP])
    model = leafsolve.train(config).model
    np.testing.assert_allclose(export_and_run(model, {"data": np.float32(images)}), model.predict(images), atol=1e-4)


def test_table_model_has_one_input_per_column():
    net = [MLP[0], {"type": "Linear", "num_output": 1}, {"type": "Huber"}]
    model = leafsolve.train(make_customer_config(write_customers(), net, target="income", drop="kind")).model
    columns = {
        "size": np.float32([row[2] or np.nan for row in CUSTOMER_ROWS]),
        "city": np.array(["Atlantis", *(row[4] for row in CUSTOMER_ROWS[1:])], object),
    }
    np.testing.assert_allclose(export_and_run(model, columns), model.predict(columns), rtol=1e-5)


def test_host_layer_is_rejected_by_name():
    class OnHost(NumpyLayer):
        def forward(self, x):
            return x

    model = Model(Net([OnHost()], {"data": (1, 2)}, backend=ReferenceBackend()))
    with pytest.raises(InputError, match="layer onhost1 cannot be exported to ONNX: it runs NumPy"):
        model.export("model.onnx")
    assert not Path("model.onnx").exists()
