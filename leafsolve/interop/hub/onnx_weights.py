"""Imports a hub model whose weights are an ONNX file, with its tokenizer or image processor."""

from pydantic import NonNegativeInt, PositiveInt

from leafsolve.base.errors import require_extra
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.sequences.text import MASK_INPUT, SEGMENTS_INPUT, TOKENS_INPUT
from leafsolve.data.tables.columns import Column
from leafsolve.data.transforms.tokenized import TokenizerInput
from leafsolve.interop.hub.generation import ignore_generation_settings
from leafsolve.interop.hub.heads import get_head_name, read_head
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.text.encoders import VARIANTS, Variant
from leafsolve.interop.hub.text.tokenizers import load_tokenizer
from leafsolve.interop.hub.vision.processors import PROCESSOR_FILE, read_image_processor
from leafsolve.interop.imported import ImportedModel, resize_to_text_length
from leafsolve.layers.graph.layer import Graph
from leafsolve.net.graph import NetGraph
from leafsolve.storage.model_file import ModelFile

ONNX_FILES = ("model.onnx", "onnx/model.onnx")
EXTERNAL_DATA_SUFFIXES = ("_data", ".data")
DEFAULT_POSITION_COUNT = 512
PADDING_TOKENS = ("[PAD]", "<pad>")


def find_onnx_file(repository: Repository) -> str | None:
    """Return the name of the model's ONNX file, if it has no weights in safetensors."""
    file_name = next(filter(repository.has_file, ONNX_FILES), None)
    return file_name if file_name and not repository.find_weight_files() else None


def convert_onnx_repository(repository: Repository, file_name: str) -> ImportedModel:
    """Convert the ONNX file `file_name`. A side file that is not applied is rejected."""
    with require_extra("onnx"):
        from leafsolve.interop.onnx.reading.importer import convert_model, read_onnx_file

    path = repository.find_file(file_name)
    assert path
    for suffix in EXTERNAL_DATA_SUFFIXES:
        repository.find_file(file_name + suffix)
    sample_shape: tuple[int, ...] = ()
    image_inputs = read_image_processor(repository, "ViT") if repository.has_file(PROCESSOR_FILE) else None
    if image_inputs:
        sample_shape = image_inputs.shapes["data"][1:]
    imported = convert_model(read_onnx_file(path), f"{repository.name}/{file_name}", sample_shape)
    if image_inputs:
        imported.model.preprocessing.inputs = image_inputs.transform
    imported = imported._replace(model=apply_model_files(imported.model, repository))

    repository.config.ignore("*")  # the graph is the architecture that it describes
    ignore_generation_settings(repository)
    repository.ignore_files("*quantize_config.json", "onnx/*")  # of the other variants of the weights
    repository.reject_unread_settings()
    repository.rejections.raise_if_any()
    repository.rejections.require_matched_patterns()
    return imported


def apply_model_files(model: ModelFile, repository: Repository) -> ModelFile:
    """Return the imported `model` with the tokenizer and the class names that `repository` has for it."""
    graph, preprocessing = model.graph, model.preprocessing
    if takes_tokenizer_arrays(graph):
        inputs = _read_tokenizer_input(repository, graph)
        assert inputs.text
        graph, preprocessing = resize_to_text_length(graph, inputs.text.length), Preprocessing(inputs=inputs)
    if get_head_name(repository.config).endswith("Classification") and len(graph.output_shape) == 2:
        return read_head(repository).create_classifier(preprocessing, graph, model.weights)
    return ModelFile.create(graph, model.weights, preprocessing)


def takes_tokenizer_arrays(graph: NetGraph) -> bool:
    """Return whether a tokenizer gives all inputs of `graph`. Without a mask, padding would change its result."""
    return graph.input_shapes.keys() - {SEGMENTS_INPUT} == {TOKENS_INPUT, MASK_INPUT}


def _read_tokenizer_input(repository: Repository, graph: NetGraph) -> TokenizerInput:
    config = repository.config
    model_type = config.get("model_type", "")
    variant = VARIANTS.get(model_type, Variant())
    tokenizer = load_tokenizer(repository, "GPT2Tokenizer" if model_type == "gpt2" else variant.tokenizer_class)
    token_ids = (tokenizer.backend.token_to_id(token) for token in PADDING_TOKENS)
    padding_id = config.get("pad_token_id", None, NonNegativeInt | None)
    if padding_id is None:
        padding_id = next((token_id for token_id in token_ids if token_id is not None), 0)

    (layer,) = graph.layers
    assert isinstance(layer, Graph)
    fixed_length = next(source.shape[-1] for source in layer.definition.inputs if source.name == TOKENS_INPUT)
    position_count = config.get("max_position_embeddings", None, PositiveInt | None)
    if position_count and variant.padding_index is not None:
        position_count -= padding_id + 1
    max_length = min(tokenizer.max_length, position_count or float("inf"))
    encoder = tokenizer.create_encoder(
        length=fixed_length or (DEFAULT_POSITION_COUNT if max_length > 2**20 else int(max_length)),
        truncation_side=tokenizer.truncation_side,
        segments=SEGMENTS_INPUT in graph.input_shapes or None,
        padding_id=padding_id,
    )
    columns = [Column(name="text", type="text", exact=True)]
    return TokenizerInput(columns=columns, text=encoder, pairs="optional", any_length=not fixed_length)
