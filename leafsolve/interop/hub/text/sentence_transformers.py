"""What sentence-transformers adds to an encoder: a prompt and a length before it, and pooling and modules after it."""

from collections.abc import Callable, Sequence
from functools import partial

from pydantic import PositiveInt

from leafsolve.interop.building import NetBuilder, reject_if
from leafsolve.interop.hub.blocks import add_first_token_pooling, add_linear, add_norm
from leafsolve.interop.hub.heads import SENTENCE_TRANSFORMERS_FILE
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.settings import Settings
from leafsolve.interop.hub.text.tokenizers import ModelTokenizer

Module = Callable[[NetBuilder, str], None]  # adds layers, of which the last has the given name

TRANSFORMER_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")]
POOLING_MODES = {  # the `pool` of TokenPooling
    "cls": "first",
    "max": "max",
    "mean": "average",
    "mean_sqrt_len_tokens": "sqrt_length",
    "weightedmean": "weighted",
    "lasttoken": "last",
}
LEGACY_POOLING_KEYS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
DENSE_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": None,
    "torch.nn.modules.activation.Tanh": "TanH",
    **{f"torch.nn.modules.activation.{name}": name for name in ("ReLU", "GELU", "SiLU", "Sigmoid")},
}
LAYER_NORM_EPS = 1e-5


class SentenceTransformer:
    """The settings of sentence-transformers. A model without any has mean pooling.

    Args:
        repository: The model.
        tokenizer: Its tokenizer, to which `do_lower_case` is applied.
    """

    def __init__(self, repository: Repository, tokenizer: ModelTokenizer) -> None:
        self._repository = repository
        config = _read_transformer_settings(repository)
        if config.get("do_lower_case", False):
            tokenizer.enable_lower_case()
        self.max_length: float = config.get("max_seq_length", None, PositiveInt | None) or tokenizer.max_length

        model_config = repository.read_settings(SENTENCE_TRANSFORMERS_FILE)
        model_config.ignore("__version__", "similarity_fn_name", "keep_in_fp32_modules")
        model_config.require("model_type", "SentenceTransformer", "CrossEncoder")
        self.prompt = _read_default_prompt(model_config)

        self._modules: list[Module] = []
        pooling_directory = self._read_modules()
        self.has_pooling = pooling_directory is not None
        pooling = repository.read_settings(f"{pooling_directory or '1_Pooling'}/config.json")
        skips_prompt = not pooling.get("include_prompt", True)
        skip = _count_prompt_tokens(tokenizer, self.prompt) if skips_prompt and self.prompt else 0
        self._modules.insert(0, partial(_add_pooling, _read_pooling_modes(pooling), skip))
        if size := model_config.get("truncate_dim", None, PositiveInt | None):
            self._modules.append(partial(_add_truncation, size))

    def _read_modules(self) -> str | None:
        """Read the modules that follow the pooling, and return the directory of the pooling, if it is listed."""
        pooling_directory = None
        for index, entry in enumerate(self._repository.read_settings_list("modules.json")):
            entry.ignore("idx", "name")  # the order of the list counts
            entry.require("kwargs", [])
            class_path, directory = entry.get("type", ""), entry.get("path", "")
            class_name = class_path.rpartition(".")[2] if class_path.startswith("sentence_transformers.") else ""
            if class_name == "Transformer" and index == 0:
                entry.require("path", "", ".")
            elif class_name == "Pooling" and index == 1:
                pooling_directory = directory
            elif class_name in MODULE_READERS and index > 0:
                config = self._repository.read_settings(f"{directory or index}/config.json")
                config.require("module_input_name", "sentence_embedding")
                config.require("module_output_name", "sentence_embedding", None)
                self._modules += MODULE_READERS[class_name](self._repository, directory, config)
            else:
                entry.reject("type", f"supported: Transformer, then Pooling, then any of {', '.join(MODULE_READERS)}")
        return pooling_directory

    def add_layers(self, builder: NetBuilder) -> None:
        """Add the layers from the encoder's output to the one named `embedding`."""
        self._repository.require_known_file("modules.json")  # transformers does not download it
        for index, add_module in enumerate(self._modules):
            is_last = index == len(self._modules) - 1
            add_module(builder, "embedding" if is_last else f"module{index + 1}" if index else "pooled")

    def reject_layers(self) -> None:
        """Reject the modules that follow the pooling, for a model with a classifier."""
        reject_if(len(self._modules) > 1, "a classifier with further modules or with truncate_dim")


def _read_transformer_settings(repository: Repository) -> Settings:
    config = repository.read_settings(next(filter(repository.has_file, TRANSFORMER_FILES), TRANSFORMER_FILES[0]))
    config.ignore("unpad_inputs", "query_length", "document_length")  # `encode` applies neither length
    config.require("transformer_task", "feature-extraction", "sequence-classification")
    config.require("module_output_name", "token_embeddings", "scores")
    outputs = ("last_hidden_state", "logits")
    config.require("modality_config", *({"text": {"method": "forward", "method_output_name": x}} for x in outputs))
    for key in ("processing_kwargs", "query_expansion", "model_args", "tokenizer_args", "config_args"):
        config.require(key, None, {})
    return config


def _read_default_prompt(config: Settings) -> str | None:
    prompts: dict[str, str | None] = config.get("prompts", None, dict[str, str | None] | None) or {}
    name = config.get("default_prompt_name", None, str | None)
    if name is not None and name not in prompts:
        config.reject("default_prompt_name", "prompts has no such key")
    return prompts.get(name) or None


def _count_prompt_tokens(tokenizer: ModelTokenizer, prompt: str) -> int:
    """Return the number of tokens of `prompt` with the special tokens before it."""
    encoding = tokenizer.backend.encode(prompt)
    return len(encoding) - sum(encoding.special_tokens_mask[-1:])


def _read_pooling_modes(config: Settings) -> list[str]:
    config.ignore("word_embedding_dimension", "embedding_dimension")  # which only reports the size of the output
    flags = [config.get(f"pooling_mode_{key}", False) for key in LEGACY_POOLING_KEYS]
    legacy_modes = [mode for mode, is_enabled in zip(POOLING_MODES, flags, strict=True) if is_enabled]
    value = config.get("pooling_mode", None, str | list[str] | None)
    modes = [value] if isinstance(value, str) else value or legacy_modes or ["mean"]
    if not POOLING_MODES.keys() >= set(modes):
        config.reject("pooling_mode", f"supported: {', '.join(POOLING_MODES)}")
    return [POOLING_MODES.get(mode, "average") for mode in modes]


def _add_pooling(pools: Sequence[str], skip: int, builder: NetBuilder, name: str) -> None:
    source = builder.last_output
    if len(pools) > 1:
        parts = [builder.add_layer("TokenPooling", pool, [source], pool=pool, skip=skip) for pool in pools]
        builder.add_layer("Concat", name, parts)
    elif skip or pools[0] not in ("first", "average", "max"):
        builder.add_layer("TokenPooling", name, pool=pools[0], skip=skip)
    elif pools[0] == "first":
        add_first_token_pooling(builder, name)
    else:
        builder.add_layer("Pooling", "pool", pool=pools[0], global_pooling=True)
        builder.add_layer("Flatten", name)


def _add_truncation(size: int, builder: NetBuilder, name: str) -> None:
    builder.add_layer("Slice", name, stop=min(size, builder.get_shape(builder.last_output)[1]))


def _read_dense(repository: Repository, directory: str, config: Settings) -> list[Module]:
    activation = config.choose("activation_function", "torch.nn.modules.activation.Tanh", DENSE_ACTIVATIONS)
    declared_shape = [config.get(key, None, int | None) for key in ("out_features", "in_features")]
    has_bias, has_residual = config.get("bias", True), config.get("use_residual", False)
    repository.find_weight_files(directory)

    def add_dense(builder: NetBuilder, name: str) -> None:
        state_dict, source = repository.read_state_dict(directory), builder.last_output
        tensors = {key: state_dict.pop_tensor(f"linear.{key}") for key in ("weight", "bias")[: 1 + has_bias]}
        shape = list(tensors["weight"].shape)
        reject_if(shape != declared_shape, f"a {directory} of shape {shape}, where its config has {declared_shape}")
        add_linear(builder, "dense" if activation or has_residual else name, tensors)
        if activation:
            builder.add_layer(activation, "dense_activation" if has_residual else name)
        if has_residual:
            branch = builder.last_output
            if shape[0] != shape[1]:
                add_linear(builder, "dense_residual", state_dict.pop_module("residual"), inputs=[source])
                source = builder.last_output
            builder.add_layer("Add", name, [branch, source])

    return [add_dense]


def _read_layer_norm(repository: Repository, directory: str, config: Settings) -> list[Module]:
    config.ignore("dimension")  # the tensors have it
    repository.find_weight_files(directory)

    def add_layer_norm(builder: NetBuilder, name: str) -> None:
        add_norm(builder, repository.read_state_dict(directory).pop_module("norm"), LAYER_NORM_EPS, name)

    return [add_layer_norm]


def _read_dropout(repository: Repository, directory: str, config: Settings) -> list[Module]:
    config.ignore("dropout")  # applies only in training
    return []


def _read_normalize(repository: Repository, directory: str, config: Settings) -> list[Module]:
    def add_normalize(builder: NetBuilder, name: str) -> None:
        builder.add_layer("Normalize", name)

    return [add_normalize]


MODULE_READERS = {
    "Dense": _read_dense,
    "LayerNorm": _read_layer_norm,
    "Dropout": _read_dropout,
    "Normalize": _read_normalize,
}
