"""A trained model, used from Python."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import leafsolve
from leafsolve import InputError
from leafsolve.layers import Elementwise, Linear, SoftmaxCrossEntropy
from leafsolve.solvers import SGD, Adam
from leafsolve.solvers.base import ISolver
from tests.helpers import MLP, assert_same_bits, make_config, make_samples

SHAPES = {"data": (5, 7), "label": (5,)}
CLASSIFIER = [{"type": "Linear", "num_output": 2}, {"type": "SoftmaxCrossEntropy"}]


class Frame(dict):
    """The part of the data frame interface that leafsolve uses."""

    columns = property(list)


def test_concurrent_predictions_do_not_interfere():
    model = leafsolve.Model(leafsolve.Net(MLP, SHAPES))
    batches = [make_samples(300, seed)["data"] for seed in range(40)]
    expected = list(map(model.predict, batches))
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(list(pool.map(model.predict, batches)), expected)


@pytest.mark.parametrize("names", [("a", "b"), ("x", "y"), ("data", "b"), ("a", "label")])
def test_every_form_of_a_table_gives_the_same_classes(names):
    a, b = np.random.default_rng(0).standard_normal((2, 200))
    frame, labels = Frame(zip(names, (a, b), strict=True)), np.where(a > b, "up", "down")
    config = make_config(data={"train": Frame(frame, kind=labels), "target": "kind"}, net=CLASSIFIER)
    model = leafsolve.train(config, overrides={"train.max_iter": 300}).model
    predictions = model.classify(frame)
    assert (predictions == labels).mean() > 0.95
    rows = [dict(zip(names, row, strict=True)) for row in zip(a, b, strict=True)]
    for source in (dict(frame), rows, np.c_[a, b], {"data": np.c_[a, b]}):
        assert model.classify(source).tolist() == predictions.tolist()
    assert model.evaluate(frame, labels)["accuracy"] == pytest.approx((predictions == labels).mean())


def test_images_may_be_files_or_pillow_images():
    pixels = np.random.default_rng(0).integers(256, size=(6, 1, 8, 8), dtype=np.uint8)
    model = leafsolve.train(make_config(data={"train": (pixels, np.arange(6) % 2)}, net=CLASSIFIER)).model
    images, files = [Image.fromarray(image[0]) for image in pixels], [f"{i}.png" for i in range(6)]
    for image, file in zip(images, files, strict=True):
        image.save(file)
    for source in (images, files):
        np.testing.assert_array_equal(model.predict(source), model.predict(pixels))


def test_run_resolves_to_its_best_model():
    run = leafsolve.train(make_config(data={"val": 0.3}, solver={"base_lr": 1}, train={"max_iter": 60}))
    assert_same_bits(run.best.weights(), load_file(run.folder / "best.safetensors"))
    assert_same_bits(leafsolve.Model(leafsolve.Net(MLP, SHAPES, weights=run)).weights(), run.best.weights())
    with pytest.raises(InputError, match=r"no tensor 'hiden.weight' .*'hidden.weight'"):
        leafsolve.Net(MLP, SHAPES, weights={"hiden.weight": np.zeros((9, 7))})


def test_nets_of_the_same_layers_keep_their_own_weights():
    layers = [Linear(num_output=4), SoftmaxCrossEntropy()]
    first, second = (leafsolve.Net(layers, SHAPES, seed=seed) for seed in (1, 2))
    first_weight, second_weight = (net.layers[0].learnable_weights_data()[0].numpy() for net in (first, second))
    np.testing.assert_array_equal(first_weight, first.learnable_weights_data()[0])
    assert (first_weight != second_weight).all()
    with pytest.raises(InputError, match="lr_mult cannot change once the layer is in a Net"):
        layers[0].lr_mult = 0


def test_attribute_that_a_model_file_would_lose_is_rejected():
    class Times(Elementwise):
        factor = 1

        def formula(self, x):
            return x * self.factor

    layer = Times()
    layer.factor = 3
    with pytest.raises(InputError, match="would lose its `factor`"):
        leafsolve.train(make_config(net=[layer, *MLP]))
    assert not Path("runs").exists()


def test_reused_solver_adapts_its_policy_to_the_length_of_each_run():
    solver = SGD(base_lr=1e-2, lr_policy="poly")
    for length in (4, 10):
        run = leafsolve.train(make_config(train={"max_iter": length}) | {"solver": solver})
        assert run.metrics[-1]["lr"] == pytest.approx(1e-2 / length)


def test_callback_may_change_the_solver():
    solver, config = Adam(), make_config(train={"log_interval": 10})
    changed = leafsolve.train(config | {"solver": solver}, callbacks=lambda record: setattr(solver, "beta1", 0.5))
    config["solver"] = {"type": "Adam"}
    leafsolve.train(config, "parts", overrides={"train.max_iter": 10})
    resumed = leafsolve.train(config, "parts", overrides={"solver.beta1": 0.5}, resume=True)
    assert_same_bits(changed.model.weights(), resumed.model.weights())


def test_failing_callback_leaves_a_checkpoint():
    config = make_config(train={"log_interval": 7})
    with pytest.raises(ZeroDivisionError):
        leafsolve.train(config, "run", callbacks=lambda record: 1 / 0)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["iter-000000007.safetensors"]


def test_plugin_that_starts_training_is_rejected():
    Path("script.py").write_text("import leafsolve\nleafsolve.train('config.yaml')")
    with pytest.raises(InputError, match="trains when loaded as a plug-in"):
        leafsolve.train(make_config(plugins=["script.py"]))


def test_unseen_categories_are_warned_about(capsys):
    frame = Frame(plan=["basic", "pro"] * 10, kind=["a", "b"] * 10)
    model = leafsolve.train(make_config(data={"train": frame, "target": "kind"}, net=CLASSIFIER)).model
    model.predict({"plan": ["Basic", "", "pro"]})
    assert not capsys.readouterr().err
    model.predict({"plan": ["basic", "", "porr"]})
    assert "did not see, such as 'porr', in 1 row; it saw basic, pro" in capsys.readouterr().err


def test_layers_of_a_config_expose_the_trained_weights_and_can_be_reconfigured():
    layers = [Linear(num_output=4), SoftmaxCrossEntropy()]
    for bias in (True, False):
        layers[0].bias = bias
        weights = leafsolve.train(make_config() | {"net": layers}).model.weights()
        assert_same_bits({array.name: array.numpy() for array in layers[0].learnable_weights_data()}, weights)


def test_derived_attributes_are_allowed_but_undeclared_init_arguments_are_not():
    class DivideByWidth(Elementwise):
        def __init__(self, function=np.tanh, **options):
            super().__init__(**options)
            self.function = function

        def weights(self, shape):
            self.width = shape[1]
            return {}

        def formula(self, x):
            return self.function(x) / self.width

    run, x = leafsolve.train(make_config(net=[DivideByWidth(), *MLP])), make_samples()["data"]
    run.model.save("again.safetensors")
    np.testing.assert_array_equal(leafsolve.load("again.safetensors").predict(x), run.model.predict(x))
    with pytest.raises(InputError, match="would lose its `function`"):
        leafsolve.train(make_config(net=[DivideByWidth(np.sin), *MLP]))


def test_target_of_a_pair_does_not_replace_an_input_column():
    frame, y = Frame(a=np.arange(20.0) % 7, label=np.arange(20.0) % 3), np.arange(20) % 2
    for targets, expected_names in ((y, ["a", "label"]), (frame["label"], ["a"])):
        model = leafsolve.train(make_config(data={"train": (frame, targets)})).model
        assert [column.name for column in model.preprocessing.inputs.columns] == expected_names


def test_policy_may_be_changed_between_runs_and_replaced_in_a_callback():
    solver, config = SGD(lr_policy={"type": "exp", "gamma": 0.5}), make_config(train={"log_interval": 10})
    leafsolve.train(config | {"solver": solver})
    solver.lr_policy.gamma = 1
    assert leafsolve.train(config | {"solver": solver}).metrics[-1]["lr"] == 0.01
    run = leafsolve.train(config | {"solver": solver}, callbacks=lambda record: setattr(solver, "lr_policy", "poly"))
    assert run.metrics[-1]["lr"] == pytest.approx(0.01 / 20)
    with pytest.raises(InputError, match="iter_size cannot change"):
        leafsolve.train(config | {"solver": solver}, callbacks=lambda record: setattr(solver, "iter_size", 2))


def test_run_does_not_mutate_the_policy_argument():
    policy = ISolver.from_config({"type": "SGD", "lr_policy": {"type": "multistep", "steps": "1 epoch"}}).lr_policy
    solver, config = SGD(lr_policy=policy), make_config(train={"log_interval": 15})
    run = leafsolve.train(config | {"solver": solver}, callbacks=lambda record: solver.lr_policy.steps.append(16))
    assert run.metrics[-1]["lr"] == pytest.approx(1e-4)
    assert policy.to_config()["steps"] == ["1 epoch"]
