"""Reads what a classifier's outputs mean: their names, and the task that interprets them."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from leafsolve.base.stored_arrays import StoredArray
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.tables.columns import Column
from leafsolve.data.transforms.targets import ClassTargets, TableTargets
from leafsolve.interop.hub.declaration import Declaration
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.settings import Settings
from leafsolve.net.graph import NetGraph
from leafsolve.storage.model_file import ModelFile
from leafsolve.tasks import Task
from leafsolve.tasks.multilabel import Multilabel
from leafsolve.tasks.regression import Regression

CLASSIFIER_LAYER = "classifier"
SENTENCE_TRANSFORMERS_FILE = "config_sentence_transformers.json"
ACTIVATIONS_BY_PROBLEM_TYPE = {
    None: None,
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "identity",
}
CROSS_ENCODER_ACTIVATIONS: dict[str | None, str | None] = {
    None: None,
    **dict.fromkeys(("torch.nn.modules.linear.Identity", "torch.nn.Identity"), "identity"),
    **dict.fromkeys(("torch.nn.modules.activation.Sigmoid", "torch.nn.Sigmoid"), "sigmoid"),
}


def get_class_name(config: Settings) -> str:
    """Return the class in `architectures`, or "" if there is none."""
    return str((config.get("architectures", None, list[str] | None) or [""])[0])


def get_head_name(config: Settings) -> str:
    """Return the head of the class in `architectures`, such as `SequenceClassification`, or "" for a base model."""
    match = re.search(r"(?<=For)[A-Z]\w*|(LMHead|DoubleHeads)(?=Model)", get_class_name(config))
    return match[0] if match else ""


class Head(NamedTuple):
    """The settings of a model's classifier. They have no effect on a model without one."""

    config: Settings
    labels: Mapping[int, str]
    label_counts: Mapping[str, int]  # by the key that implies each
    problem_activation: str | None
    cross_encoder_activation: str | None

    def create_model(self, declaration: Declaration, graph: NetGraph, weights: Mapping[str, StoredArray]) -> ModelFile:
        """Return the model with the targets and the task of its classifier, whose output stays the logits."""
        preprocessing = Preprocessing(inputs=declaration.inputs.transform)
        if graph.output_name != CLASSIFIER_LAYER:
            return ModelFile.create(graph, weights, preprocessing)
        return self.create_classifier(preprocessing, graph, weights, declaration)

    def create_classifier(
        self,
        preprocessing: Preprocessing,
        graph: NetGraph,
        weights: Mapping[str, StoredArray],
        declaration: Declaration | None = None,
    ) -> ModelFile:
        """Return the model for a `graph` that gives logits, and set the targets of `preprocessing`."""
        names = self._get_names(graph.output_shape[1], declaration.class_names if declaration else ())
        activation = self._get_activation(len(names))
        if declaration and declaration.build_targets:
            preprocessing.targets = declaration.build_targets(names)
        elif activation == "softmax" or len(graph.output_shape) > 2:  # a token classifier has no problem type
            preprocessing.targets = ClassTargets(names=names)
        else:
            preprocessing.targets = TableTargets(columns=[Column(name=name, type="number") for name in names])
            task: Task = Multilabel(label_names=names) if activation == "sigmoid" else Regression()
            return ModelFile(graph, weights, preprocessing, task)
        return ModelFile.create(graph, weights, preprocessing)

    def _get_names(self, output_count: int, default_names: Sequence[str]) -> list[str]:
        """Return a unique name for each output. An unnamed one gets its index, and a duplicate gets it as a suffix."""
        for key, label_count in self.label_counts.items():
            if label_count != output_count:
                self.config.reject(key, f"the classifier has {output_count} outputs")
        if self.labels.keys() != set(range(len(self.labels))):
            self.config.reject("id2label", "expected the indices from 0")
        labels = self.labels or dict(enumerate(default_names if len(default_names) == output_count else ()))
        first_indices: dict[str, int] = {}
        names = [str(labels.get(index, index)) for index in range(output_count)]
        return [
            name if first_indices.setdefault(name, index) == index else f"{name} ({index})"
            for index, name in enumerate(names)
        ]

    def _get_activation(self, output_count: int) -> str:
        """Return the function that the model's library applies to the logits."""
        if output_count == 1:
            if self.problem_activation == "softmax":
                self.config.reject("problem_type", "the classifier has one output")
            return self.cross_encoder_activation or self.problem_activation or "sigmoid"
        # Cross-encoders with several classes are saved with the identity by default.
        return self.problem_activation or ("sigmoid" if self.cross_encoder_activation == "sigmoid" else "softmax")


def read_head(repository: Repository) -> Head:
    config = repository.config
    config.ignore("architectures", "label2id", "_num_labels", "label_descriptions")  # the tensors and `id2label` decide
    label_counts = {}
    if labels := config.get("id2label", None, dict[int, str | int] | None):
        label_counts["id2label"] = len(labels)
    elif labels := dict(enumerate(config.get("label_names", None, list[str] | None) or ())):
        label_counts["label_names"] = len(labels)
    if label_count := config.get("num_labels", None, int | None):
        label_counts = label_counts or {"num_labels": label_count}
    problem_activation = config.choose("problem_type", None, ACTIVATIONS_BY_PROBLEM_TYPE)
    return Head(config, labels, label_counts, problem_activation, _read_cross_encoder_activation(repository))


def _read_cross_encoder_activation(repository: Repository) -> str | None:
    """Return the activation of a cross-encoder, whose location depends on the version of sentence-transformers."""
    section = repository.config.get_section("sentence_transformers")
    section.ignore("version")
    activations = [
        repository.read_settings(SENTENCE_TRANSFORMERS_FILE).choose("activation_fn", None, CROSS_ENCODER_ACTIVATIONS),
        section.choose("activation_fn", None, CROSS_ENCODER_ACTIVATIONS),
        repository.config.choose("sbert_ce_default_activation_function", None, CROSS_ENCODER_ACTIVATIONS),
    ]
    return next(filter(None, activations), None)
