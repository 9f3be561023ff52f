"""Chooses the explanation that fits a model's inputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from leafsolve.base.arrays import Dataset
from leafsolve.base.errors import InputError
from leafsolve.model.explanation.attributions import Attributions, compute_attributions
from leafsolve.model.explanation.outputs import ExplainedOutputs
from leafsolve.model.explanation.saliency import Saliency, compute_saliency, find_image_input

if TYPE_CHECKING:
    from leafsolve.model.model import Model


class Explainer:
    """Loads `data` to explain the predictions of `model`. The arguments are those of `Model.explain`."""

    def __init__(self, model: Model, data: Any, target: str | int | None = None, background: Any = None) -> None:
        if model.preprocessing.inputs.task:
            raise InputError(f"explain applies to tables, arrays and images, but the model's task is {model.task.name}")
        if len(model.net.graph.output_names) > 1 and not model.net.graph.losses:
            raise InputError("explain needs a net with a loss or with one output, but this one has several outputs")
        self._model = model
        self._outputs = ExplainedOutputs(model, target)
        self._background = background
        self.dataset: Dataset = model.load_dataset(data, [model.net.graph.output_name])
        self.image_input = find_image_input(self.dataset)
        if self.image_input and background is not None:
            raise InputError("background does not apply to images, each of which is compared with a blurred copy")

    def explain_predictions(self, sample: bool) -> Attributions | Saliency:
        """Explain every row, or with `sample`, as many as a summary needs."""
        if self.image_input:
            return compute_saliency(self._model, self.dataset, self._outputs, self.image_input, sample)
        return compute_attributions(self._model, self.dataset, self._outputs, self._background, sample)
