"""BERT, DistilBERT, RoBERTa, XLM-R and MPNet, as variants of one encoder."""

from functools import partial
from typing import Any, NamedTuple

from pydantic import NonNegativeInt, PositiveInt

from leafsolve.base.arrays import get_lengths_name, get_segments_name
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.data.tables.columns import Column
from leafsolve.data.transforms.tables import TableInput
from leafsolve.interop.building import NetBuilder
from leafsolve.interop.hub import blocks
from leafsolve.interop.hub.declaration import Architecture, Declaration, ModelInputs
from leafsolve.interop.hub.heads import CLASSIFIER_LAYER, get_head_name
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.settings import Settings
from leafsolve.interop.hub.state_dict import StateDict
from leafsolve.interop.hub.text.sentence_transformers import SentenceTransformer
from leafsolve.interop.hub.text.tokenizers import load_tokenizer
from leafsolve.interop.imported import DEFAULT_BATCH_SIZE
from leafsolve.ops import Shape

WORD_TABLE = "embeddings.word_embeddings.weight"
POSITION_TABLE = "embeddings.position_embeddings.weight"
SEGMENT_TABLE = "embeddings.token_type_embeddings.weight"
SUPPORTED_HEADS = ("", "MaskedLM", "PreTraining", "SequenceClassification", "TokenClassification")
NO_EFFECT_KEYS = (
    *("dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout", "classifier_dropout", "*_dropout_prob"),
    *("initializer_range", "sinusoidal_pos_embds"),  # of the initial weights
    *("directionality", "pooler_*", "tie_weights_", "output_past", "gradient_checkpointing"),  # which nothing reads
)
NO_EFFECT_TENSORS = (
    *("embeddings.position_ids", "embeddings.token_type_ids", "pooler.dense"),
    # The heads of pretraining
    *("cls.predictions", "cls.predictions.decoder", "cls.seq_relationship"),
    *("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"),
    *("vocab_transform", "vocab_layer_norm", "vocab_projector"),
    *("lm_head", "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"),
)


class Variant(NamedTuple):
    """How an encoder differs from BERT."""

    tensor_prefix: str = "bert"
    tokenizer_class: str = "BertTokenizer"
    modules: blocks.BlockModules = blocks.BERT_MODULES
    size_keys: tuple[str, str] = ("hidden_size", "intermediate_size")
    block_keys: tuple[Any, ...] = ()  # the arguments of `read_block_options`
    eps: float | None = None  # if the config does not set it
    has_segments: bool = True
    padding_index: int | None = None  # if positions are numbered from the ID of the padding token
    reads_padding_index: bool = False  # whether `pad_token_id` overrides it
    relative_buckets: int | None = None
    head: tuple[str, str, str] = ("pooler.dense", "TanH", "classifier")  # of a sequence classifier


DISTILBERT = Variant(
    tensor_prefix="distilbert",
    tokenizer_class="DistilBertTokenizer",
    modules=blocks.BlockModules(
        prefix="transformer.layer",
        in_proj=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out_proj="attention.out_lin",
        norm1="sa_layer_norm",
        linear1="ffn.lin1",
        linear2="ffn.lin2",
        norm2="output_layer_norm",
    ),
    size_keys=("dim", "hidden_dim"),
    block_keys=("n_layers", "n_heads", ("activation", "gelu")),
    eps=1e-12,
    has_segments=False,
    head=("pre_classifier", "ReLU", "classifier"),
)
ROBERTA = Variant(
    tensor_prefix="roberta",
    tokenizer_class="RobertaTokenizer",
    padding_index=1,
    reads_padding_index=True,
    head=("classifier.dense", "TanH", "classifier.out_proj"),
)
MPNET = ROBERTA._replace(
    tensor_prefix="mpnet",
    tokenizer_class="MPNetTokenizer",
    modules=blocks.BERT_MODULES._replace(
        in_proj=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out_proj="attention.attn.o",
        norm1="attention.LayerNorm",
    ),
    has_segments=False,
    reads_padding_index=False,
    relative_buckets=32,
)
VARIANTS = {
    "bert": Variant(),
    "distilbert": DISTILBERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA._replace(tokenizer_class="XLMRobertaTokenizer"),
    "mpnet": MPNET,
}


def _read_architecture_keys(config: Settings, variant: Variant) -> blocks.BlockOptions:
    config.ignore(*NO_EFFECT_KEYS)
    config.require("position_embedding_type", "absolute")
    config.match_tensor("vocab_size", WORD_TABLE, 0)
    config.match_tensor("max_position_embeddings", POSITION_TABLE, 0)
    config.match_tensor(variant.size_keys[0], WORD_TABLE, 1)
    config.match_tensor(variant.size_keys[1], f"{variant.modules.prefix}.0.{variant.modules.linear1}.weight", 0)
    if variant.has_segments:
        config.match_tensor("type_vocab_size", SEGMENT_TABLE, 0)
    if variant.relative_buckets:  # transformers computes 32 buckets, whatever the key says
        config.require("relative_attention_num_buckets", variant.relative_buckets)
    options = blocks.read_block_options(config, *variant.block_keys)
    return options._replace(norm_first=False, eps=variant.eps or options.eps)


def _create_inputs(encoder: TextEncoder, takes_pairs: bool) -> ModelInputs:
    shape = (DEFAULT_BATCH_SIZE, encoder.length)
    shapes: dict[str, Shape] = {"data": shape, get_lengths_name("data"): shape[:1]}
    if encoder.segments and takes_pairs:
        shapes[get_segments_name("data")] = shape
    column = Column(name="text", type="text", exact=True)
    return ModelInputs(TableInput(columns=[column], text=encoder, pairs="optional" if takes_pairs else None), shapes)


def _add_embeddings(
    builder: NetBuilder, state_dict: StateDict, variant: Variant, padding_index: int | None, has_second_segment: bool
) -> None:
    """The first segment's vector is added to the position table, and the second is stored as the difference to it."""
    blocks.add_token_embedding(builder, state_dict.pop_matrix(WORD_TABLE))
    table = state_dict.pop_tensor(POSITION_TABLE)
    if variant.has_segments:
        segment_table = state_dict.pop_tensor(SEGMENT_TABLE)
        table += segment_table[0]
    inputs = [] if padding_index is None else [builder.last_output, "data"]
    name = builder.add_layer(
        "PositionEmbedding", "positions", inputs, max_length=len(table), padding_index=padding_index
    )
    builder.set_weights(name, weight=table)
    if has_second_segment:
        segments_name = get_segments_name("data")
        inputs = [name, segments_name] if segments_name in builder.input_shapes else []
        name = builder.add_layer("SegmentEmbedding", "segments", inputs)
        builder.set_weights(name, weight=segment_table[1] - segment_table[0])


def _add_blocks(builder: NetBuilder, state_dict: StateDict, variant: Variant, options: blocks.BlockOptions) -> None:
    blocks.add_blocks(builder, state_dict, variant.modules, options, relative_buckets=variant.relative_buckets)
    if variant.relative_buckets:
        config, owner = builder.layers[-1], "blocks.self_attn"
        if config.get("repeat", 1) > 1:
            owner = "blocks.0.self_attn"
            sharing = {"params": {"relative_bias": {"share": owner}}}
            config["sublayers"] = {f"{index}.self_attn": sharing for index in range(1, config["repeat"])}
        builder.set_weights(owner, relative_bias=state_dict.pop_tensor("encoder.relative_attention_bias.weight"))


def _add_sequence_classifier(builder: NetBuilder, state_dict: StateDict, variant: Variant) -> None:
    pooler, activation, classifier = variant.head
    blocks.add_first_token_pooling(builder, "summary")
    blocks.add_linear(builder, "pooler", state_dict.pop_module(pooler))
    builder.add_layer(activation, "features")
    blocks.add_linear(builder, CLASSIFIER_LAYER, state_dict.pop_module(classifier))


def declare_encoder(variant: Variant, repository: Repository) -> Declaration:
    """Declare an encoder with its classifier, or without one, with the pooling of sentence-transformers."""
    config = repository.config
    options = _read_architecture_keys(config, variant)
    head_name = get_head_name(config)
    if head_name not in SUPPORTED_HEADS:
        config.reject("architectures", f"supported heads: {', '.join(filter(None, SUPPORTED_HEADS))}")
    padding_index = variant.padding_index
    if variant.reads_padding_index:
        padding_index = config.get("pad_token_id", padding_index, NonNegativeInt)

    tokenizer = load_tokenizer(repository, variant.tokenizer_class)
    sentence_transformer = SentenceTransformer(repository, tokenizer)
    if sentence_transformer.has_pooling:
        head_name = ""
    first_position = 0 if padding_index is None else padding_index + 1
    position_count = config.get("max_position_embeddings", 512, PositiveInt) - first_position
    has_segments = variant.has_segments and tokenizer.has_token_types and config.get("type_vocab_size", 2) > 1
    encoder = tokenizer.create_encoder(
        length=int(min(sentence_transformer.max_length, position_count)),
        truncation_side=tokenizer.truncation_side,
        prompt=sentence_transformer.prompt,
        segments=has_segments or None,
    )
    # An embedding model has no input for segments, so that its exported file needs none.
    takes_pairs = head_name == "SequenceClassification" or not (has_segments or head_name == "TokenClassification")

    def build_net(builder: NetBuilder, state_dict: StateDict) -> None:
        _add_embeddings(builder, state_dict, variant, padding_index, has_segments)
        blocks.add_norm(builder, state_dict.pop_module("embeddings.LayerNorm"), options.eps)
        _add_blocks(builder, state_dict, variant, options)
        has_classifier = state_dict.has_module(variant.head[2]) and not sentence_transformer.has_pooling
        if head_name == "TokenClassification":
            sentence_transformer.reject_layers()
            blocks.add_linear(builder, CLASSIFIER_LAYER, state_dict.pop_module("classifier"), flatten=False)
        elif head_name == "SequenceClassification" or has_classifier:
            sentence_transformer.reject_layers()
            _add_sequence_classifier(builder, state_dict, variant)
        else:
            sentence_transformer.add_layers(builder)
        state_dict.discard(*NO_EFFECT_TENSORS)

    return Declaration(_create_inputs(encoder, takes_pairs), build_net, variant.tensor_prefix)


ARCHITECTURES: dict[str, Architecture] = {name: partial(declare_encoder, variant) for name, variant in VARIANTS.items()}
