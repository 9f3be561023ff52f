"""A trained net with its preprocessing and task."""

from __future__ import annotations

import math
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import InputError
from leafsolve.base.files import PathLike, validate_output_path
from leafsolve.base.ranks import ProcessGroup
from leafsolve.base.terminal import format_count, format_list
from leafsolve.config.document import Document
from leafsolve.config.plugins import require_outside_plugin
from leafsolve.data.chat.dataset import ConversationDataset
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.sequences.windows import TokenWindows
from leafsolve.data.sources import open_source
from leafsolve.data.tables.columns import FeatureMatrix
from leafsolve.interop.export import export_model
from leafsolve.model.explanation.attributions import Attributions
from leafsolve.model.explanation.explainer import Explainer
from leafsolve.model.explanation.saliency import Saliency
from leafsolve.model.generation.generator import Prompt, TextGenerator
from leafsolve.model.intervals import Interval, measure_coverage, predict_intervals
from leafsolve.model.onnx_layout import OnnxLayout
from leafsolve.net.inference import Inference, concatenate_batches
from leafsolve.net.net import Net
from leafsolve.net.packed_passes import PackedPasses, select_row_lengths
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import Shape
from leafsolve.storage.model_file import ModelFile, read_model, write_model
from leafsolve.tasks import Task, infer_task
from leafsolve.tasks.chat import convert_to_chat
from leafsolve.tasks.language import CHAT_HINT
from leafsolve.tasks.metrics import select_scalar_metrics
from leafsolve.tasks.spans import Span, Spans
from leafsolve.tasks.thresholds import DecisionOptions

MAX_CACHED_INPUT_SIZES = 8  # besides the size that the net was built for
INTEGER_PATTERN = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.00?)?")


def load(
    path: PathLike,
    plugins: Iterable[PathLike] = (),
    device: str | int = "auto",
    kernels: str = "auto",
    overrides: Iterable[str] | Mapping[str, Any] = (),
) -> Model:
    """Open a model.

    Args:
        path: A model file, or a run directory, which resolves to its best model.
        plugins: The plug-in files that the model needs. They are executed.
        device: As `device` in a config.
        kernels: As `kernels` in a config.
        overrides: Keys under `data`, as for `--set`, that describe how new files differ from the training files,
            or that replace a classifier's `threshold` or `positive_class`. With `task` "chat", a language model takes
            conversations.
    """
    graph, weights, preprocessing, task, _ = read_model(path, plugins)
    if overrides:
        document = Document.from_overrides(overrides, "data")
        with document.locate_errors("data"):
            section = dict(document.data["data"])
            if section.get("task") == "chat":
                del section["task"]
                graph, preprocessing = convert_to_chat(graph, preprocessing)
                task = infer_task(graph, preprocessing)
            decision = DecisionOptions(**{key: section.pop(key, None) for key in DecisionOptions.get_fields()})
            decision.reject_rules("a saved model")
            task = task.with_decision_options(decision)
            preprocessing = preprocessing.with_overrides(section) if section else preprocessing
    return create_model(ModelFile(graph, weights, preprocessing, task), device, kernels)


def create_model(model_file: ModelFile, device: str | int = "auto", kernels: str = "auto") -> Model:
    """Load the weights of `model_file` onto a device. The other arguments are those of `load`."""
    graph = model_file.graph
    graph.require_deterministic_plugins()
    net = Net.from_graph(graph, open_backend(device, kernels), weights=model_file.weights, is_trainable=False)
    return Model(net, model_file.preprocessing, model_file.task)


class Model:
    """Its methods take data as training did: a path, an array, a dict of arrays or columns, or a data frame.

    Args:
        net: The net, with its weights.
        preprocessing: The transforms of raw data. By default arrays are used as they are.
        task: What the output means. By default it is the task that the net's first loss declares.
    """

    def __init__(self, net: Net, preprocessing: Preprocessing | None = None, task: Task | None = None) -> None:
        self.net = net
        self.preprocessing = preprocessing or Preprocessing()
        self.task = task or infer_task(net.graph, self.preprocessing)
        self.layout = OnnxLayout(net.graph)
        self._sample_shapes = {name: shape[1:] for name, shape in net.graph.input_shapes.items()}
        self._get_resized_inference = lru_cache(MAX_CACHED_INPUT_SIZES)(partial(_create_resized_inference, net))
        self._get_packed_passes = lru_cache(1)(partial(PackedPasses, net.graph, net.backend, ranks=ProcessGroup()))

    def __repr__(self) -> str:
        graph = self.net.graph
        inputs = ", ".join(f"{name} {shape[1:]}" for name, shape in graph.input_shapes.items())
        return f"<Model of {len(graph.nodes)} layers: {inputs} to {graph.output_shape[1:]}>"

    def weights(self) -> dict[str, Array]:
        """Return the tensors by name, as a model file holds them."""
        return {name: array.numpy() for name, array in self.net.table.get_arrays().items()}

    def save(self, path: PathLike) -> None:
        """Write a model file to `path`, which `leafsolve.load` opens."""
        require_outside_plugin("saves a model")
        if Path(path).suffix.lower() == ".onnx":
            raise InputError(f"{path}: save writes safetensors: for ONNX, use export")
        validate_output_path(path, (), self.preprocessing.fingerprints)
        self.net.graph.validate_serializable()
        write_model(path, self._to_model_file())

    def export(self, path: PathLike, format: str | None = None, dtype: str | None = None) -> None:
        """Write the model to `path` for other programs.

        Args:
            path: A file, or for "hub" and "peft" a new directory.
            format: "onnx", "gguf", "hub" or "peft". By default it is that of the suffix of `path`.
            dtype: That of the weights, for "hub" and "gguf".
        """
        export_model(self._to_model_file(), path, format, dtype)

    def _to_model_file(self) -> ModelFile:
        return ModelFile(self.net.graph, self.net.table.get_stored_arrays(), self.preprocessing, self.task)

    def load_dataset(
        self, data: Any, output_names: Sequence[str] = (), preprocessing: Preprocessing | None = None
    ) -> Dataset:
        """Return `data` encoded and validated for computing `output_names`, or without any, for evaluation.

        `preprocessing` encodes it in place of the model's own.
        """
        source = open_source(self.layout.add_batch_axis(data))
        dataset = (preprocessing or self.preprocessing).load_dataset(source, labelled=not output_names)
        if inputs := self.preprocessing.array_input:
            inputs.warn_if_unscaled(source)
        if encoder := self.preprocessing.inputs.get_text_encoder():
            encoder.warn_if_unknown(dataset)
        return self.get_inference(dataset).validate_dataset(dataset, output_names)

    def get_inference(self, dataset: Dataset) -> Inference:
        """Return the net's inference passes, rebuilt for the image size or length of `dataset` if the weights allow."""
        net_shapes = self._sample_shapes
        shapes = {name: dataset.get_sample_shape(name) for name in net_shapes if name in dataset.arrays}
        if "label" not in shapes and "data" in shapes and net_shapes.get("label") == net_shapes["data"]:
            shapes["label"] = shapes["data"]  # one label per token, which the net's loss needs to be built
        changed_shapes = tuple((name, shape) for name, shape in shapes.items() if shape != net_shapes[name])
        if changed_shapes and all(len(shape) == len(net_shapes[name]) for name, shape in changed_shapes):
            return self._get_resized_inference(changed_shapes)
        return self.net.inference

    def predict(self, data: Any = None, **arrays: Any) -> Array:
        """Return the input of the first loss for each sample, with a regression in its target's units.

        Args:
            data: The samples.
            arrays: Further inputs of the net, by name.
        """
        name = self.net.graph.single_output_name
        return self.outputs(_merge_inputs(data, arrays), name)[name]

    def predict_interval(self, data: Any = None, level: float = 0.9, **arrays: Any) -> Interval:
        """Return the result of `predict`, and bounds that contain the fraction `level` of the targets.

        The other arguments are those of `predict`.
        """
        dataset = self.load_dataset(_merge_inputs(data, arrays), [self.net.graph.single_output_name])
        return predict_intervals(self, dataset, level)

    def outputs(self, data: Any, layers: str | Iterable[str] = ()) -> dict[str, Array]:
        """Return the outputs of `layers` for `data` by name, by default all outputs of the net."""
        graph = self.net.graph
        names = graph.select_outputs(layers)
        if _is_empty_array(data):
            return {name: np.empty((0, *graph.layer_output_shapes[name][1:]), np.float32) for name in names}
        dataset = data if isinstance(data, Dataset) else self.load_dataset(data, names)
        return self.layout.restore_axes(concatenate_batches(self.predict_batches(dataset, names), len(dataset)))

    def predict_batches(self, dataset: Dataset, names: Sequence[str]) -> Generator[dict[str, Array], None, None]:
        """Yield the outputs `names` batch by batch.

        From the first invalid output on, nothing is yielded, and an error at the end lists all invalid samples.
        """
        output_name = self.net.graph.output_name
        invalid_indices: dict[str, list[int]] = {}  # by layer
        start = 0
        for batch in self.get_inference(dataset).predict_batches(dataset, names):
            if output_name in batch:
                batch[output_name] = self.task.decode_output(batch[output_name], self.preprocessing, dataset, start)
            for name, array in batch.items():
                if not np.isfinite(array).all() and (is_invalid := self._find_invalid_samples(name, array)).any():
                    invalid_indices.setdefault(name, []).extend((start + np.flatnonzero(is_invalid)).tolist())
            start += len(batch[names[0]])
            if not invalid_indices:
                yield batch
        if invalid_indices:
            subject = f"the output of layer {next(iter(invalid_indices))}"
            raise _create_non_finite_error(dataset, subject, sorted(set().union(*invalid_indices.values())))

    def _find_invalid_samples(self, name: str, output: Array) -> Array:
        """Return a mask of the invalid samples. An inner layer may hold infinities, which it uses for masking."""
        if name == self.net.graph.output_name:
            return self.task.find_invalid_samples(output)
        return np.asarray(np.isnan(output.reshape(len(output), -1)).any(axis=1))

    def evaluate(
        self, data: Any = None, label: Any = None, *, interval: float | None = None, **arrays: Any
    ) -> dict[str, float]:
        """Return the loss and metrics over every sample, as in a validation.

        Args:
            data: The samples.
            label: Their targets, if `data` does not hold them.
            interval: The level of the intervals whose `coverage` and `interval_width` are added.
            arrays: Further inputs of the net, by name.
        """
        if label is not None and arrays:
            arrays["label"] = label
        elif label is not None:
            data = (data, label)
        return select_scalar_metrics(self.compute_finite_metrics(_merge_inputs(data, arrays), interval))

    def compute_finite_metrics(self, data: Any, interval: float | None = None) -> dict[str, Any]:
        """Load `data` and return its metrics, or raise an error that lists the samples whose loss is not finite."""
        if not self.net.graph.criterion_weights:
            encoder = self.preprocessing.inputs.get_text_encoder()
            hint = f": {CHAT_HINT}" if encoder and encoder.chat_template else ""
            raise InputError(f"the model has no loss or metric to evaluate{hint}")
        self.task.require_fitted()
        dataset = self.load_dataset(data)
        with np.errstate(invalid="ignore"):
            results = self.compute_metrics(dataset)
        if not all(map(math.isfinite, select_scalar_metrics(results).values())):
            indices = self.get_inference(dataset).find_non_finite_samples(dataset).tolist()
            raise _create_non_finite_error(dataset, "the loss", indices)
        return results if interval is None else results | measure_coverage(self, dataset, interval)

    def compute_metrics(
        self, dataset: Dataset, group: ProcessGroup | None = None, inference: Inference | None = None
    ) -> dict[str, Any]:
        """Return the results of the net's losses and metrics, followed by the task's.

        Args:
            dataset: The encoded samples.
            group: The ranks that share the samples, by default this process alone.
            inference: The passes to run in place of the net's own.
        """
        if isinstance(dataset, ConversationDataset):
            return self._evaluate_conversations(dataset)
        inference = inference or self.get_inference(dataset)
        if group is None or inference.graph.mixes_samples:  # dividing the samples would change the batches
            group = ProcessGroup()
        metrics = self.task.create_metrics(self.net.graph, self.preprocessing, dataset, group)
        local_dataset = dataset.select_range(group.get_local_range(len(dataset)))
        results = inference.evaluate(local_dataset, metrics.add_batch if metrics else None, group.all_reduce_sum)
        task_results = metrics.compute_results() if metrics else {}
        kept_names = results.keys() - self.task.replaced_metrics
        return results | {name: value for name, value in task_results.items() if name not in kept_names}

    def _evaluate_conversations(self, dataset: ConversationDataset) -> dict[str, float]:
        net = self.net
        row_lengths = select_row_lengths(net.graph, net.backend, dataset.token_counts, len(dataset))
        with net.inference.lock:
            return self._get_packed_passes(row_lengths).evaluate(
                list(map(dataset.get_conversation, range(len(dataset))))
            )

    @property
    def classes(self) -> list[str] | None:
        """The class names, if the net picks one class per sample."""
        return self.task.classes

    def probabilities(self, output: Array) -> Array:
        """Return the probability of each class or label, from the `output` of `predict`."""
        return self.task.compute_probabilities(np.asarray(output))

    def classify(self, data: Any = None, **arrays: Any) -> Array:
        """Return the class of each sample: its name, or its number if all classes are integers.

        That is the most probable one, unless the model has a threshold. A multilabel model with thresholds gives a
        boolean array of shape (samples, labels). The arguments are those of `predict`.
        """
        name, data = self.net.graph.single_output_name, _merge_inputs(data, arrays)
        if _is_empty_array(data):
            outputs: Iterable[Array] = [self.predict(data)]
        else:
            outputs = (batch[name] for batch in self.predict_batches(self.load_dataset(data, [name]), [name]))
        decisions = np.concatenate(list(map(self.task.decide_classes, outputs)))
        return np.take(_parse_integer_names(self.classes) or self.classes, decisions) if self.classes else decisions

    def explain(
        self, data: Any, *, target: str | int | None = None, background: Any = None, sample: bool = False
    ) -> Attributions | Saliency:
        """Return the attributions of each row's prediction to the columns, or for images their saliency maps.

        Args:
            data: The samples.
            target: The name of the only class, label or target column to explain.
            background: The rows to compare with. By default `data`, or if it has few rows, the training statistics.
            sample: Whether to explain only a sample of `data`, which is enough for the importance of the columns.
        """
        return Explainer(self, data, target, background).explain_predictions(sample)

    def find_spans(self, data: Any) -> list[list[Span]]:
        """Return the labelled spans that a token classifier finds in each text of `data`, whatever its length."""
        if not isinstance(self.task, Spans):
            raise InputError(f"the model is no token classifier, so it finds no spans: its task is {self.task.name}")
        name = self.net.graph.output_name
        dataset = self.load_dataset(data, [name], self.task.get_decoding_preprocessing(self.preprocessing))
        with closing(self.predict_batches(dataset, [name])) as batches:
            return list(self.task.decode_spans((batch[name] for batch in batches), self.preprocessing, dataset))

    def generate(
        self, prompt: Prompt = "", length: int = 500, temperature: float | None = None, seed: int = 0, *,
        system: str | None = None, raw: bool = False, stop: str | Iterable[str] = (), top_k: int | None = None,
        top_p: float | None = None, min_p: float | None = None, repetition_penalty: float | None = None,
    ) -> str:  # fmt: skip
        """Return a chat model's reply to `prompt`, or the text that another language model generates after it.

        A sampling argument that is None has the model's default, or else no effect.

        Args:
            prompt: A user's message, a list of messages with `role` and `content`, or the text to continue.
                A mapping is a row of chat data, which may have `tools` and `chat_template_kwargs`.
            length: The maximum number of tokens to generate.
            temperature: Divides the logits. At 0, the most probable token is taken.
            seed: The seed of the sampling.
            system: The system message.
            raw: Whether to continue `prompt` without the chat template.
            stop: The result ends before the first occurrence of any of these strings.
            top_k: Samples only this many most probable tokens, or all if it is 0.
            top_p: Samples only the fewest tokens whose probabilities sum to this.
            min_p: Samples only tokens with at least this fraction of the largest probability.
            repetition_penalty: Above 1, lowers the logits of the tokens in the prompt and the result.
        """
        pieces = self.generate_stream(
            prompt, length, temperature, seed, system=system, raw=raw, stop=stop,
            top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty,
        )  # fmt: skip
        with self.net.inference.lock:  # so that threads do not evict each other's cache
            return "".join(pieces)

    def generate_stream(
        self, prompt: Prompt = "", length: int = 500, temperature: float | None = None, seed: int = 0, *,
        system: str | None = None, raw: bool = False, stop: str | Iterable[str] = (), top_k: int | None = None,
        top_p: float | None = None, min_p: float | None = None, repetition_penalty: float | None = None,
    ) -> Iterator[str]:  # fmt: skip
        """Return an iterator over the pieces of the result of `generate`, each computed when it is requested."""
        sampling = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
        return self.text_generator.generate_text(
            prompt, length, seed, system, stop, raw, temperature=temperature, **sampling
        )

    @cached_property
    def text_generator(self) -> TextGenerator:
        """The generator behind `generate`, which keeps its compiled passes and their cache."""
        return TextGenerator(self.net, self.task.get_generation_encoder(self.preprocessing))


def _create_resized_inference(net: Net, sample_shapes: Iterable[tuple[str, Shape]]) -> Inference:
    graph = net.graph.resize_inputs(dict(sample_shapes))
    return Inference(graph, net.backend, net.inference.lock) if graph else net.inference


def _merge_inputs(data: Any, arrays: Mapping[str, Any]) -> Any:
    """Return the positional argument `data` and the keyword arguments `arrays` as one source."""
    if not arrays:
        return data
    return arrays if data is None else {"data": data, **arrays}


def _is_empty_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.shape[:1] == (0,)


def _parse_integer_names(names: Sequence[str]) -> list[int] | None:
    """Return `names` as integers, if all are distinct ones."""
    integers = [int(match[1]) for name in names if (match := INTEGER_PATTERN.fullmatch(name))]
    return integers if len(set(integers)) == len(names) else None


def _create_non_finite_error(dataset: Dataset, subject: str, indices: Sequence[int]) -> InputError:
    """Return an error that lists the samples `indices` by file or row. Rows of tables and texts count from 1."""
    rows = indices if dataset.indices is None else dataset.indices[list(indices)].tolist()
    first_row = int(any(isinstance(array, FeatureMatrix | TokenWindows) for array in dataset.arrays.values()))
    names = [dataset.file_paths[row] if dataset.file_paths else str(row + first_row) for row in rows]
    return InputError(
        f"{dataset.source}: {subject} is NaN or infinite for {format_count(len(names), 'row')}: {format_list(names)}"
    )
