"""Which task a config or a net gets, and which options that task accepts."""

import numpy as np
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.base.tensor_files import read_tensors, write_tensors
from leafsolve.layers import Loss
from leafsolve.ops import ReferenceBackend
from leafsolve.training.job import Job
from tests.helpers import MLP, make_config, make_samples


@pytest.mark.parametrize(
    ("last_layer", "output_shape", "label_shape", "expected_name"),
    [
        ("SoftmaxCrossEntropy", (3,), (), "classes"),
        ("Hinge", (3,), (), "classes"),
        ("Softmax", (3,), (), "classes"),
        ("SigmoidCrossEntropy", (1,), (), "classes"),
        ("SigmoidCrossEntropy", (3,), (3,), "multilabel"),
        ("SoftmaxCrossEntropy", (3, 4, 4), (4, 4), "segmentation"),
        ("SoftmaxCrossEntropy", (3, 4), (4,), "raw"),
        ("MeanSquaredError", (3,), (3,), "values"),
    ],
)
def test_task_follows_from_the_loss_and_the_output_shape(last_layer, output_shape, label_shape, expected_name):
    shapes = {"data": (2, *output_shape), "label": (2, *label_shape)}
    net = leafsolve.Net(["Power", last_layer], shapes, backend=ReferenceBackend())
    assert leafsolve.Model(net).task.name == expected_name


def test_loaded_model_has_the_saved_task_whatever_its_last_layer():
    leafsolve.train(make_config(), "run")
    tensors, metadata = read_tensors("run/model.safetensors")
    assert metadata["task"]["type"] == "Classification"
    write_tensors("raw.safetensors", tensors, metadata | {"task": {"type": "Raw"}})
    assert leafsolve.load("raw.safetensors").classes is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "langage"}, r"unknown task 'langage' \(did you mean 'language'"),
        ({"task": "values"}, "task is values, but the loss SoftmaxCrossEntropy is for classes"),
        ({"horizon": 3}, "horizon does not apply to data without task: forecast"),
        ({"task": "Forecast", "stride": 3}, "stride does not apply to data without task: language"),
        ({"task": "language", "target": "y"}, "target does not apply to the task language"),
        ({"task": "forecast", "tokens": "subwords"}, "tokens does not apply to the task forecast"),
        ({"task": "forecast", "val": None, "folds": 2, "fold": 1}, "folds does not apply to the task forecast"),
        ({"task": "segmentation", "features": "robust"}, "features does not apply"),
    ],
)
def test_options_of_other_tasks_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        Job(make_config(data=options))


def test_plugin_loss_that_takes_named_classes_as_indices_is_classification():
    class NegativeLogit(Loss):
        def emit(self, tape, x, label):
            tape.expect_classes(label, x.shape[1])
            return tape.map(x.shape[:1], lambda n: -x[n, label[n]])

    samples = make_samples()
    samples["label"] = np.array(list("abcd"))[samples["label"]]
    job = Job(make_config(data={"train": samples}, net=[*MLP[:3], {"type": "NegativeLogit"}]))
    assert job.task.classes == list("abcd")
