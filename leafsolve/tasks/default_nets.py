"""The default nets for one prediction per sample. The inputs determine the body, and the task the head."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from leafsolve.data.profiling.base import DatasetProfile
from leafsolve.data.robust import get_embedding_offsets
from leafsolve.tasks.recipes import (
    SMALL_DATASET_SIZE,
    CommentedValue,
    Recipe,
    choose_batch_size,
    count_epochs,
    make_layer,
)

FULL_DECAY_ITERATIONS = 3000  # a dense net's weight decay is 1 up to this many iterations, and then inversely less
FULL_DECAY_ROWS = 250  # the same for the number of rows of a table
MAX_BINNED_OUTPUTS = 1024  # over all numeric columns, unless there are more columns than that
ROWS_PER_BIN = 40
MAX_WIDE_VOCABULARY_SIZE = 100_000  # every step updates a whole embedding table, so a larger one is narrow
EMBEDDING_PARAMS = {"weight": {"init": {"type": "gaussian", "std": 0.02}}}

HeadBuilder = Callable[[str], list[CommentedValue]]  # from the type of the output layer to that layer and the loss


def build_default_recipe(profile: DatasetProfile, build_head: HeadBuilder) -> Recipe:
    """Return a bag of words for text, an ensemble for a table, a convolutional net for images, or else a dense net."""
    table_input = profile.preprocessing.table_input
    if table_input and table_input.text:
        return build_text_recipe(profile, build_head, table_input.text.vocabulary_size)
    if table_input and table_input.encodings:
        return _build_ensemble_recipe(profile, build_head)
    shape = profile.channels_first_examples.shape[1:]
    if len(shape) in (2, 3) and min(shape[1:]) >= 4:
        return _build_convolutional_recipe(profile, build_head)
    return _build_dense_recipe(profile, build_head)


def _round_to_one_digit(value: float) -> float:
    return float(f"{value:.1g}")


def _build_dense_recipe(profile: DatasetProfile, build_head: HeadBuilder) -> Recipe:
    """Dense nets overfit without strong weight decay. A long run needs less, because the decay accumulates."""
    sample_count = profile.sample_count
    batch_size = choose_batch_size(sample_count)
    epochs = count_epochs(600, batch_size, sample_count, min_epochs=5 if sample_count > 100_000 else 20)
    net = []
    for width in [64] if sample_count < SMALL_DATASET_SIZE else [256, 128]:
        net += [make_layer("Linear", num_output=width), make_layer("ReLU")]
    weight_decay = _round_to_one_digit(min(FULL_DECAY_ITERATIONS * batch_size / (epochs * sample_count), 1))
    return Recipe([*net, *build_head("Linear")], batch_size, epochs, base_lr=0.01, weight_decay=weight_decay)


def _build_feature_layers(profile: DatasetProfile) -> list[CommentedValue]:
    """Return the layers that combine the feature arrays of a table into one vector."""
    shapes = profile.input_shapes
    net = []
    outputs = ["data"] if "data" in shapes else []
    if "ranks" in shapes:
        width = int(np.clip(MAX_BINNED_OUTPUTS // shapes["ranks"][0], 1, 8))
        bin_count = int(np.clip(profile.sample_count // ROWS_PER_BIN, 4, 96 if width > 1 else 8))
        comment = "a learned piecewise-linear function of each number's rank"
        net.append(make_layer("Bins", comment, name="curves", inputs="ranks", num_bins=bin_count, num_output=width))
        outputs.append("curves")
    if "codes" in shapes:
        category_count = get_embedding_offsets(profile.preprocessing.inputs.get_columns())[-1]
        net += [
            make_layer(
                "Embedding",
                "for columns with many categories",
                inputs="codes",
                num_embeddings=category_count,
                num_output=16,
                params=EMBEDDING_PARAMS,
            ),
            make_layer("Flatten", name="categories"),
        ]
        outputs.append("categories")
    return [*net, make_layer("Concat" if len(outputs) > 1 else "Flatten", inputs=outputs)]


def _build_ensemble_recipe(profile: DatasetProfile, build_head: HeadBuilder) -> Recipe:
    """Return an ensemble with averaged weights and early stopping.

    A small table is overfitted within a few epochs, so it gets more weight decay and more frequent validation.
    """
    row_count = profile.sample_count
    input_count = sum(map(math.prod, profile.input_shapes.values()))
    is_large = row_count >= 100_000
    batch_size = int(np.clip(2 ** round(math.log2(row_count / 48)), 16, 512))
    member_count = 8 if row_count < 50_000 and input_count < 1000 else 4 if input_count < 4000 else 2
    hidden_layers = [
        make_layer("Linear", num_output=256 if is_large else 192, flatten=False),
        make_layer("ReLU"),
        make_layer("Dropout", ratio=0.1),
    ]
    net = [
        *_build_feature_layers(profile),
        make_layer("Members", "ensemble members that share the following layers", count=member_count),
        *hidden_layers * 2,
        *build_head("Ensemble"),
    ]
    weight_decay = _round_to_one_digit(np.clip(FULL_DECAY_ROWS / row_count, 0.1, 1))
    train = {"ema": CommentedValue(0.99, "validation and the saved model use a moving average of the weights")}
    if profile.section.get("val") == 0:
        epochs = count_epochs(600, batch_size, row_count, min_epochs=10, max_epochs=300)
        return Recipe(net, batch_size, epochs, base_lr=2e-3, weight_decay=weight_decay, train=train)
    val_interval = int(np.clip(row_count // batch_size, 25 if row_count < 1000 else 50, 1000))
    train["val_interval"] = CommentedValue(val_interval, "iterations")
    train["early_stopping"] = CommentedValue(6, "validations without improvement")
    epochs = count_epochs(3000, batch_size, row_count, min_epochs=20 if is_large else 80, max_epochs=500)
    return Recipe(net, batch_size, epochs, base_lr=2e-3, weight_decay=weight_decay, lr_policy="fixed", train=train)


def build_channel_layers(profile: DatasetProfile) -> list[CommentedValue]:
    """Return the layer that adds a channel axis to greyscale images without one, if it is needed."""
    shape = profile.channels_first_examples.shape[1:]
    if shape == profile.examples.shape[1:]:
        return []
    return [make_layer("Reshape", "one greyscale channel", shape=list(shape))]


def _build_convolutional_recipe(profile: DatasetProfile, build_head: HeadBuilder) -> Recipe:
    """Each stage halves the resolution and doubles the channels, until about 7 × 7 pixels remain."""
    sample_count = profile.sample_count
    shortest_side = min(profile.channels_first_examples.shape[2:])
    net = build_channel_layers(profile)
    for stage in range(max(math.ceil(math.log2(shortest_side / 7)), 1)):
        net += [
            make_layer("Convolution", num_output=min(32 << stage, 128), kernel_size=3, pad=1, bias=False),
            make_layer("BatchNorm"),
            make_layer("ReLU"),
            make_layer("Pooling", pool="max", kernel_size=2),
        ]
    net += [make_layer("Linear", num_output=128), make_layer("ReLU"), make_layer("Dropout", ratio=0.2)]
    batch_size = choose_batch_size(sample_count)
    epochs = count_epochs(4000 if sample_count > 5000 else 600, batch_size, sample_count, min_epochs=5)
    return Recipe([*net, *build_head("Linear")], batch_size, epochs, base_lr=3e-3, weight_decay=0.05)


def build_text_recipe(
    profile: DatasetProfile, build_head: HeadBuilder, vocabulary_size: int, encoder: Sequence[CommentedValue] = ()
) -> Recipe:
    """Return a bag of words, with mean pooling for a text's topic and max pooling for its keywords.

    Args:
        profile: The table. Its other columns are encoded in parallel.
        build_head: Gives the output layer and the loss.
        vocabulary_size: The number of tokens.
        encoder: The layers of a pretrained encoder that runs in parallel. The last one is named `encoded`.
    """
    is_multilingual = encoder and vocabulary_size > MAX_WIDE_VOCABULARY_SIZE
    net = [
        *encoder,
        make_layer(
            "Embedding",
            name="words",
            inputs="data" if profile.has_only_text else "text",
            num_embeddings=vocabulary_size,
            num_output=8 if is_multilingual else 64,
            params=EMBEDDING_PARAMS,
        ),
        make_layer("Pooling", name="mean", pool="average", global_pooling=True),
        make_layer("Pooling", name="max", inputs="words", pool="max", global_pooling=True),
        make_layer("Concat", inputs=["mean", "max"]),
        make_layer("Flatten", name="bag"),
    ]
    if encoder:
        net.append(make_layer("Concat", inputs=["encoded", "bag"]))
    net.append(make_layer("Dropout", name="text_features", ratio=0.5))
    if not profile.has_only_text:
        net += [
            *_build_feature_layers(profile),
            make_layer("Linear", "encodes the other columns", num_output=128),
            make_layer("ReLU", name="column_features"),
            make_layer("Concat", inputs=["text_features", "column_features"]),
        ]
    row_count = profile.sample_count
    batch_size = 32 if row_count < 50_000 else 128
    epochs = max(
        count_epochs(400, batch_size, row_count, min_epochs=1),
        count_epochs(2500, batch_size, row_count, min_epochs=2, max_epochs=8),
    )
    return Recipe([*net, *build_head("Linear")], batch_size, epochs, base_lr=5e-3, weight_decay=0.01)
