"""Chat: the tokens of the assistant's replies in conversations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from leafsolve.base.arrays import Dataset
from leafsolve.base.errors import InputError, OptionError, format_suggestion
from leafsolve.base.terminal import format_count
from leafsolve.config.types import NameList
from leafsolve.data.chat.dataset import IGNORED_LABEL, ConversationDataset
from leafsolve.data.chat.loading import ConversationEncoder
from leafsolve.data.chat.messages import iterate_keys
from leafsolve.data.chat.reading import Row, normalize_key, read_rows
from leafsolve.data.chat.template_selection import apply_template
from leafsolve.data.loading import complete_training_data, select_unseen_samples
from leafsolve.data.options import SPLIT_OPTIONS
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.profiling.base import DatasetProfile, Profiler
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.data.sources import Source, open_source
from leafsolve.data.splits.keys import TableKeys
from leafsolve.data.splits.splitter import split_samples
from leafsolve.data.tables.frames import table_from_columns
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.transforms.base import TargetTransform, override_parse_options
from leafsolve.layers import Layer, SoftmaxCrossEntropy
from leafsolve.net.graph import NetGraph
from leafsolve.tasks.base import Task
from leafsolve.tasks.finetuning_nets import PretrainedModel
from leafsolve.tasks.language import TokenInput
from leafsolve.tasks.options import TaskOptions
from leafsolve.tasks.recipes import CommentedValue, Recipe, count_epochs, make_layer

FILE_OPTIONS = ("encoding", "separator", "quoting", "header", "first_line", "last_line", "sheet")
PROMPT_KEY = "(prompt)"  # the name under which a model records the conversations that it was trained on
SUGGESTED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_DEFAULT_VALIDATION_COUNT = 500  # conversations


class ChatOptions(TaskOptions):
    chat_template: str | None = None  # a .jinja file or a tokenizer_config.json, in place of the model's template

    def validate_options(self) -> None:
        super().validate_options()
        self.reject_other_options("the task chat", (*SPLIT_OPTIONS, *FILE_OPTIONS, "length", "drop"))
        if not self.split:
            self.reject_options("data without split: latest", "time")

    def get_parse_options(self) -> ParseOptions:
        """Return the options that describe a file."""
        return ParseOptions(**{name: getattr(self, name) for name in FILE_OPTIONS})


class ChatInput(TokenInput):
    """Renders each conversation with the template of `text`, and labels the tokens of its replies."""

    task = "chat"

    parse_options: ParseOptions = ParseOptions()
    drop: NameList | None = None  # columns and keys of messages
    _overridden_names: Sequence[str] = ()  # those of `drop` that were not validated in training

    @property
    def dropped_keys(self) -> set[str]:
        return {key for name in self.drop or () for key in (name, normalize_key(name))}

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        file_overrides = {key: value for key, value in overrides.items() if key != "drop"}
        ChatOptions.from_config({"train": ".", **overrides})  # rejects the keys that no conversation has
        parse_options = override_parse_options(self.parse_options, file_overrides)
        drop = overrides.get("drop", self.drop)
        result = type(self)(text=self.text, any_length=self.any_length, parse_options=parse_options, drop=drop)
        result._overridden_names = [name for name in result.drop or () if name not in (self.drop or ())]
        return result

    def read_rows(self, source: Source) -> list[Row]:
        """Return the rows of `source`, which must have the keys that an override drops."""
        rows = read_rows(source, self.parse_options)
        _require_dropped_keys(self._overridden_names, rows)
        return rows

    def load_dataset(self, source: Source, targets: TargetTransform, labelled: bool) -> Dataset:
        """Without labels, the samples are texts, as for the model that was fine-tuned."""
        if labelled:
            rows = self.read_rows(source)
            return ConversationEncoder(self.text, self.dropped_keys).encode_rows(rows, source.name).dataset
        if not (isinstance(source.value, list) and all(isinstance(item, str) for item in source.value)):
            raise InputError(
                f"{source.name}: a chat model gives logits only for a list of texts. For replies, use generate, "
                "or the predict command with CSV output"
            )
        return super().load_dataset(source, targets, labelled)


class Chat(Task):
    """The net takes (N, L) tokens, and gives (N, vocabulary, L) logits of the next ones."""

    options_type = ChatOptions
    error_metrics = ("perplexity",)
    can_cache_features = False
    default_loss = "SoftmaxCrossEntropy"
    has_default_base_model = False
    option_comments: ClassVar[Mapping[str, str]] = {"length": "the most tokens that a conversation may have"}

    def load_data(
        self,
        options: TaskOptions,
        seed: int,
        inherited: InheritedPreprocessing = InheritedPreprocessing(),  # noqa: B008
    ) -> TrainingData:
        """`length` limits the conversations, so it need not equal the model's."""
        data = self.fit_data(options, seed, inherited)
        return complete_training_data(data, options.model_copy(update={"length": None}), inherited)

    def fit_data(self, options: TaskOptions, seed: int, inherited: InheritedPreprocessing) -> TrainingData:
        assert isinstance(options, ChatOptions)
        inputs = _fit_inputs(options, inherited)
        encoder = ConversationEncoder(inputs.text, inputs.dropped_keys, options.length)
        source = open_source(options.train)
        val_source = open_source(options.val) if options.has_validation_source else None
        rows = read_rows(source, inputs.parse_options)
        val_rows = read_rows(val_source, inputs.parse_options) if val_source else []
        _require_dropped_keys(options.drop or (), [*rows, *val_rows])

        def encode_rows(
            rows: Sequence[Row], source: Source, key_options: Sequence[str]
        ) -> tuple[ConversationDataset, TableKeys]:
            columns = {
                key: cells for name in key_options for key, cells in _select_columns(rows, options, name).items()
            }
            dataset, prompts = encoder.encode_rows(rows, source.name)
            return dataset, TableKeys(table_from_columns(columns | {PROMPT_KEY: prompts}, source.name), [PROMPT_KEY])

        dataset, keys = encode_rows(rows, source, ("group", "time"))
        train_indices, val_indices, record = split_samples(keys, None, options, seed, inherited.records)
        val: Dataset = replace(dataset, indices=val_indices)
        if val_source:
            val_dataset, val_keys = encode_rows(val_rows, val_source, ())
            size = int(max(dataset.token_counts.max(), val_dataset.token_counts.max()))  # the net has one input shape
            dataset = dataset.with_sample_size(size)
            val = select_unseen_samples(val_dataset.with_sample_size(size), val_keys, inherited.records)
        preprocessing = Preprocessing(inputs=inputs, records=[record])
        return TrainingData(replace(dataset, indices=train_indices), val or None, preprocessing)

    def complete_layers(
        self, layers: Sequence[Layer], options: TaskOptions, preprocessing: Preprocessing
    ) -> list[Layer]:
        return _set_ignored_label(layers)

    def get_generation_encoder(self, preprocessing: Preprocessing) -> TextEncoder:
        assert isinstance(preprocessing.inputs, TokenInput)
        return preprocessing.inputs.text

    def create_profile(self, profiler: Profiler) -> DatasetProfile:
        """Count the conversations. Without the model, there is no tokenizer yet."""
        options = ChatOptions.from_config(profiler.section)
        row_count = len(read_rows(profiler.source, options.get_parse_options()))
        preprocessing = Preprocessing(inputs=ChatInput(text=TextEncoder(tokenizer="", length=1)))
        tokens = np.zeros((1, 1), np.int32)
        return DatasetProfile(profiler.section, row_count, tokens, tokens, [], preprocessing=preprocessing)

    def build_recipe(self, profile: DatasetProfile) -> Recipe:
        raise InputError(
            f"{profile.section['train']}: conversations fine-tune a language model: name one with --from, "
            f"such as --from {SUGGESTED_MODEL}"
        )

    def build_finetuning_recipe(self, profile: DatasetProfile, base_model: PretrainedModel) -> Recipe:
        """Return the recipe of a LoRA adapter, or raise the errors that training would raise for the conversations."""
        options = ChatOptions.from_config(profile.section)
        options = options.model_copy(update={"val": options.val if options.has_validation_source else 0, "folds": None})
        self.load_data(options, 0, InheritedPreprocessing(base_model.preprocessing))
        lora = {"rank": 16, "alpha": 32}
        pretrained = make_layer("Pretrained", "only the adapter is trained", **base_model.layer_options, lora=lora)
        batch_size = min(profile.sample_count, 8 if profile.sample_count > 1000 else 4)
        epochs = count_epochs(200, batch_size, profile.sample_count, min_epochs=1, max_epochs=10)
        warmup = min(epochs * profile.sample_count // batch_size // 20, 100)
        net = [pretrained, make_layer(self.default_loss)]
        return Recipe(net, batch_size, epochs, base_lr=3e-4, weight_decay=0.0, warmup=warmup)

    def fit_default_options(self, profile: DatasetProfile) -> dict[str, CommentedValue]:
        fraction = float(f"{min(MAX_DEFAULT_VALIDATION_COUNT / profile.sample_count, 0.1):.1g}")
        value = CommentedValue(fraction if profile.sample_count >= 10 else 0, self.validation_comment)
        return {} if "folds" in profile.section else {"val": value}

    def describe_profile(self, profile: DatasetProfile, is_inferred: bool) -> str:
        return f"Found {format_count(profile.sample_count, 'conversation')}; the assistant's replies are learned"


def convert_to_chat(graph: NetGraph, preprocessing: Preprocessing) -> tuple[NetGraph, Preprocessing]:
    """Return the graph and preprocessing that a language model has at the start of fine-tuning on conversations."""
    inputs = preprocessing.inputs
    if isinstance(inputs, ChatInput):
        return graph, preprocessing
    if not isinstance(inputs, TokenInput):
        raise OptionError("the task chat applies only to a language model", "task")
    layers = [*graph.layers, *([] if graph.losses else [SoftmaxCrossEntropy()])]
    shapes = {**graph.input_shapes, "label": graph.input_shapes["data"]}
    chat_inputs = ChatInput(text=apply_template(inputs.text, None), any_length=inputs.any_length)
    chat_graph = NetGraph(_set_ignored_label(layers), shapes, graph.precision)
    return chat_graph, preprocessing.model_copy(update={"inputs": chat_inputs})


def _set_ignored_label(layers: Sequence[Layer]) -> list[Layer]:
    """Make the losses and metrics skip the tokens outside the replies."""
    completed_layers = list(layers)
    for index, layer in enumerate(layers):
        if "ignore_label" in layer.get_fields():
            if getattr(layer, "ignore_label") not in (None, IGNORED_LABEL):  # noqa: B009
                raise OptionError("ignore_label does not apply to the task chat", index, "ignore_label")
            completed_layers[index] = layer.model_copy(update={"ignore_label": IGNORED_LABEL})
    return completed_layers


def _fit_inputs(options: ChatOptions, inherited: InheritedPreprocessing) -> ChatInput:
    """Return the transform with the model's tokenizer. A resumed run keeps its template, and the date in it."""
    previous = inherited.inputs.inputs if inherited.inputs else None
    if not isinstance(previous, TokenInput):
        raise OptionError(
            "the task chat needs the tokenizer of a language model: start the net with a Pretrained layer, such as "
            f"{{type: Pretrained, model: {SUGGESTED_MODEL}}}, and do not set train.refit",
            "task",
        )
    if inherited.is_resumed and isinstance(previous, ChatInput):
        return previous
    encoder = apply_template(previous.text, options.chat_template)
    length = max(previous.text.length, options.length or 0)
    return ChatInput(
        text=encoder.model_copy(update={"length": length}),
        any_length=previous.any_length,
        parse_options=options.get_parse_options(),
        drop=options.drop,
    )


def _require_dropped_keys(names: Sequence[str], rows: Sequence[Row]) -> None:
    """Raise `OptionError` unless each of `names` is a column of one of `rows`, or a key of one of their messages."""
    keys = {key for row in rows for key in iterate_keys(row.cells)} if names else set()
    for name in names:
        if keys.isdisjoint((name, normalize_key(name))):
            hint = format_suggestion(name, sorted(keys))
            raise OptionError(f"there is no column or key of a message '{name}' {hint}", "drop")


def _select_columns(rows: Sequence[Row], options: ChatOptions, option_name: str) -> dict[str, list[Any]]:
    """Return the columns that the option `option_name` names. In JSON, `a.b` is the key `b` of the object `a`."""
    value, columns = getattr(options, option_name) or [], {}
    for name in [value] if isinstance(value, str) else value:
        key, (parent, _, child) = normalize_key(name), name.partition(".")
        parents = [row.cells.get(normalize_key(parent)) for row in rows]
        columns[name] = [
            cell.get(child) if child and isinstance(cell, dict) else row.cells.get(key)
            for row, cell in zip(rows, parents, strict=True)
        ]
        if all(cell is None for cell in columns[name]):
            raise OptionError(f"there is no column '{name}' {format_suggestion(key, rows[0].cells)}", option_name)
    return columns
