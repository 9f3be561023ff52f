"""Language modeling: the next token at each position of a text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import chain
from typing import Any, ClassVar, Self, TextIO

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.csv_fields import escape_csv_field
from leafsolve.base.errors import InputError
from leafsolve.config.types import PositiveInt
from leafsolve.data.chat.reading import is_conversation_file
from leafsolve.data.options import TEXT_OPTIONS
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.profiling.base import DatasetProfile, Profiler
from leafsolve.data.sequences.language import (
    DEFAULT_WINDOW_LENGTH,
    build_text_dataset,
    build_window_dataset,
    split_text,
)
from leafsolve.data.sequences.text import TextEncoder, train_tokenizer
from leafsolve.data.sequences.windows import TokenWindows
from leafsolve.data.sources import Source, open_source
from leafsolve.data.splits.passages import record_passages, remove_trained_passages
from leafsolve.data.splits.splitter import create_no_unseen_samples_error
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.transforms.base import InputTransform, TargetTransform, validate_override_keys
from leafsolve.tasks.base import Task
from leafsolve.tasks.finetuning_nets import PretrainedModel
from leafsolve.tasks.options import TaskOptions
from leafsolve.tasks.recipes import (
    CommentedValue,
    Recipe,
    count_epochs,
    make_layer,
)

CHAT_HINT = "to evaluate or predict replies, pass --set data.task=chat"
MIN_WINDOW_COUNT = 15_000  # `init` makes the windows of a short text overlap to get about this many
DEFAULT_SUBWORD_COUNT = 2000  # for `init`; the cost of the output layer is proportional to it
FINETUNING_WINDOW_LENGTH = 128  # tokens; `init` writes it for a pretrained model that takes any length
MAX_DEFAULT_WINDOW_LENGTH = 1024  # tokens, for an imported model, whose context may be a hundred times longer


class LanguageOptions(TaskOptions):
    stride: PositiveInt | None = None  # between the starts of two training windows

    def validate_options(self) -> None:
        self.reject_folds()
        super().validate_options()
        self.reject_other_options("the task language", (*TEXT_OPTIONS, "encoding"))


class TokenInput(InputTransform):
    """Cuts a text into windows of tokens, whose labels are the tokens that follow."""

    task = "language"

    text: TextEncoder
    any_length: bool = False  # whether a text shorter than a window keeps its own length
    encoding: str | None = None  # of text files

    def get_text_encoder(self) -> TextEncoder:
        return self.text

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        validate_override_keys(overrides, ["encoding"])
        options = ParseOptions.from_config({"encoding": self.encoding, **overrides})
        return self.model_copy(update={"encoding": options.encoding})

    def load_dataset(self, source: Source, targets: TargetTransform, labelled: bool) -> Dataset:
        if self.text.chat_template and is_conversation_file(source):
            raise InputError(f"{source.name}: has conversations, and the model reads running text: {CHAT_HINT}")
        parse_options = ParseOptions(encoding=self.encoding)
        if not labelled and (texts := source.read_texts(parse_options, bool(self.text.verbatim))):
            return build_text_dataset(self.text, texts, source.name, shortest=self.any_length)
        text = source.read_text(self.encoding)
        return build_window_dataset(self.text, text, source.name, labelled, shortest=self.any_length)

    def describe_inputs(self, sample_shape: tuple[int, ...]) -> str:
        return "running text"


class Language(Task):
    """The net takes (N, L) tokens, and gives (N, vocabulary, L) logits of the next ones."""

    options_type = LanguageOptions
    default_loss = "SoftmaxCrossEntropy"
    option_comments: ClassVar[Mapping[str, str]] = {
        **Task.option_comments,
        "stride": "between the starts of two windows",
    }
    validation_comment = "the last fraction of the text is held out for validation; or a path"

    def fit_data(self, options: TaskOptions, seed: int, inherited: InheritedPreprocessing) -> TrainingData:
        """The end of the text is held out. Only its characters are known to the tokenizer."""
        assert isinstance(options, LanguageOptions)
        source = open_source(options.train)
        text = source.read_text(options.encoding)
        boundary = len(text) - int(len(text) * options.validation_fraction)
        if inherited.inputs and isinstance(previous := inherited.inputs.inputs, TokenInput):
            encoder = previous.text.model_copy(update={"length": options.length or _choose_window_length(previous)})
            inputs = TokenInput(text=encoder, any_length=previous.any_length, encoding=options.encoding)
        else:
            inputs = TokenInput(text=_fit_encoder(options, text, boundary), encoding=options.encoding)
        train = build_window_dataset(inputs.text, text[:boundary], source.name, True, options.stride)
        val = None
        if options.validation_fraction:
            val = _build_unseen_windows(inputs.text, text[boundary:], f"the end of {source.name}", inherited)
        elif options.has_validation_source:
            val_source = open_source(options.val)
            val = _build_unseen_windows(inputs.text, val_source.read_text(inputs.encoding), val_source.name, inherited)
        return TrainingData(train, val, Preprocessing(inputs=inputs, records=[record_passages(text[:boundary])]))

    def get_generation_encoder(self, preprocessing: Preprocessing) -> TextEncoder:
        assert isinstance(preprocessing.inputs, TokenInput)
        return preprocessing.inputs.text

    def write_csv(self, file: TextIO, outputs: Iterable[Array], preprocessing: Preprocessing, dataset: Dataset) -> None:
        """Write one line per token, with the most probable next token and its probability."""
        encoder, windows = self.get_generation_encoder(preprocessing), dataset.arrays["data"]
        assert isinstance(windows, TokenWindows)
        format_token = cache(lambda token: escape_csv_field(encoder.decode_token(token)))
        print("token,prediction,probability", file=file)
        for index, logits in enumerate(chain.from_iterable(outputs)):
            length = None if windows.lengths is None else windows.lengths[index]
            logits = logits[: encoder.vocabulary_size, :length]
            probabilities = 1 / np.exp(logits - logits.max(axis=0)).sum(axis=0)
            lines = zip(windows[index].tolist(), logits.argmax(axis=0).tolist(), probabilities, strict=False)
            for token, prediction, probability in lines:
                file.write(f"{format_token(token)},{format_token(prediction)},{probability:.7g}\n")

    def create_profile(self, profiler: Profiler) -> DatasetProfile:
        section = profiler.section
        options = LanguageOptions.from_config(section)
        if options.tokens == "subwords":
            options.vocabulary = section["vocabulary"] = options.vocabulary or DEFAULT_SUBWORD_COUNT
        data = self.load_data(options, seed=0)
        length = self.get_generation_encoder(data.preprocessing).length
        stride = len(data.train) * length // MIN_WINDOW_COUNT | 1  # odd, so that windows start at varied offsets
        if options.stride is None and stride < length:
            options.stride = section["stride"] = stride
            data = self.load_data(options, seed=0)
        section |= {"tokens": options.tokens or "characters", "length": length}
        return DatasetProfile.from_training_data(section, data)

    def build_recipe(self, profile: DatasetProfile) -> Recipe:
        """Return a GRU: on a CPU and a few megabytes of text, it reaches a lower loss per second than a transformer."""
        encoder = self.get_generation_encoder(profile.preprocessing)
        vocabulary_size = encoder.vocabulary_size
        token_count = profile.sample_count * profile.section.get("stride", encoder.length)
        net = [
            make_layer("Embedding", num_embeddings=vocabulary_size, num_output=64 if vocabulary_size < 1000 else 256),
            make_layer(
                "GRU", "or {type: Transformer, num_heads: 4, causal: true, rotary: true, repeat: 4}", num_output=256
            ),
            *([make_layer("Dropout", ratio=0.3)] if token_count < 500_000 else []),
            make_layer(
                "Linear", "the logits of the next token", name="output", num_output=vocabulary_size, flatten=False
            ),
            make_layer(self.default_loss),
        ]
        batch_size = int(np.clip(1024 // encoder.length, 1, 16))
        epochs = count_epochs(200, batch_size, profile.sample_count, min_epochs=1)
        val_interval = CommentedValue(max(profile.sample_count // batch_size // 5, 20), "the best model is kept")
        return Recipe(
            net, batch_size, epochs, base_lr=6e-3, weight_decay=0.1, warmup=20, train={"val_interval": val_interval}
        )

    def build_finetuning_recipe(self, profile: DatasetProfile, base_model: PretrainedModel) -> Recipe:
        inputs = base_model.preprocessing.inputs
        assert isinstance(inputs, TokenInput)
        length = min(inputs.text.length, FINETUNING_WINDOW_LENGTH) if inputs.any_length else inputs.text.length
        net = [make_layer("Pretrained", **base_model.layer_options), make_layer(self.default_loss)]
        return Recipe(net, batch_size=4, epochs=1, base_lr=1e-4, weight_decay=0.01, warmup=10, data={"length": length})

    def describe_profile(self, profile: DatasetProfile, is_inferred: bool) -> str:
        encoder = self.get_generation_encoder(profile.preprocessing)
        return (
            f"Found {profile.sample_count:,} windows of {encoder.length} tokens, "
            f"with {encoder.vocabulary_size - 1:,} distinct tokens"
        )


def _choose_window_length(inputs: TokenInput) -> int:
    """Return the default of `data.length` for a model with `inputs`: its last window, or a part of its context."""
    encoder = inputs.text
    is_whole_context = inputs.any_length and encoder.length == encoder.context_length
    return min(encoder.length, MAX_DEFAULT_WINDOW_LENGTH) if is_whole_context else encoder.length


def _build_unseen_windows(encoder: TextEncoder, text: str, name: str, inherited: InheritedPreprocessing) -> Dataset:
    """Return the validation windows of `text`, without the passages that the initial weights were trained on."""
    unseen_text = remove_trained_passages(text, inherited.records)
    if text and not unseen_text:
        raise create_no_unseen_samples_error(name)
    return build_window_dataset(encoder, unseen_text, name, labelled=True)


def _fit_encoder(options: LanguageOptions, text: str, boundary: int) -> TextEncoder:
    """Train a tokenizer on `text` up to `boundary`, and on all its characters."""
    token_type = options.tokens or "characters"
    if token_type == "characters":
        options.reject_options("characters", "vocabulary")
    tokenizer = train_tokenizer([*split_text(text[:boundary]), *set(text)], token_type, options.vocabulary, True)
    return TextEncoder(tokenizer=tokenizer, length=options.length or DEFAULT_WINDOW_LENGTH)
