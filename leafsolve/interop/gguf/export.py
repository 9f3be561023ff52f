"""Writes a language model as one GGUF file, with its tokenizer and chat template."""

import json
import math
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, MODEL_ARCH_NAMES, GGMLQuantizationType, GGUFWriter, LlamaFileType

from leafsolve.base.errors import InputError
from leafsolve.base.files import replace_atomically
from leafsolve.data.sequences.sampling import SamplingDefaults
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.interop.gguf.architecture import add_hyperparameters, select_architecture
from leafsolve.interop.gguf.tensors import GgufTensor, iterate_tensors
from leafsolve.interop.gguf.vocabulary import add_vocabulary
from leafsolve.interop.hub.export.conversion import convert_to_hub
from leafsolve.storage.model_file import ModelFile

TYPES = {
    "float32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "bfloat16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "float16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "int8": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}


def _add_special_tokens(writer: GGUFWriter, encoder: TextEncoder) -> None:
    """llama.cpp stops at its eos, eot and eom tokens, and gives templates the texts of its bos and eos tokens."""
    tokenizer = encoder.loaded_tokenizer
    ids = {name: tokenizer.token_to_id(text) for name, text in encoder.all_special_tokens.items()}
    setters = [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id]
    stop_ids = [index for index in dict.fromkeys([ids.get("eos_token"), *encoder.stop_ids]) if index is not None]
    if len(stop_ids) > len(setters):
        raise InputError(f"GGUF holds {len(setters)} stop tokens, but the model has {stop_ids}. Use --format hub")
    for add_stop_id, index in zip(setters, stop_ids, strict=False):
        add_stop_id(index)
    other_setters = {
        "bos_token": writer.add_bos_token_id,
        "unk_token": writer.add_unk_token_id,
        "pad_token": writer.add_pad_token_id,
    }
    for name, add_id in other_setters.items():
        if (token_id := ids.get(name)) is not None:
            add_id(token_id)
    # llama.cpp adds the bos token to a chat too, so the template decides where there is one.
    template = encoder.chat_template
    prompt = template.render([{"role": "user", "content": "a"}]) if template else "a"
    first_id = tokenizer.encode(prompt, add_special_tokens=not template).ids[0]
    writer.add_add_bos_token(first_id == ids.get("bos_token"))
    writer.add_add_eos_token(False)


def _add_chat_template(writer: GGUFWriter, encoder: TextEncoder) -> None:
    if template := encoder.chat_template:
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.named_sources.items()])


def _add_sampling_defaults(writer: GGUFWriter, sampling: SamplingDefaults) -> None:
    if sampling.top_k is not None:
        writer.add_sampling_top_k(sampling.top_k)
    for add_value, value in (
        (writer.add_sampling_temp, sampling.temperature),
        (writer.add_sampling_top_p, sampling.top_p),
        (writer.add_sampling_min_p, sampling.min_p),
        (writer.add_sampling_penalty_repeat, sampling.repetition_penalty),
    ):
        if value is not None:
            add_value(value)


def _write_file(writer: GGUFWriter, tensors: list[GgufTensor], path: Path) -> None:
    """Write the metadata of `writer`, and then `tensors` one at a time."""
    for tensor in tensors:
        byte_count = math.prod(tensor.byte_shape)
        writer.add_tensor_info(tensor.name, tensor.byte_shape, np.dtype(np.uint8), byte_count, tensor.type)
    with replace_atomically(path) as temporary_path, closing(writer):
        writer.write_header_to_file(temporary_path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(tensor.encode())


def export_gguf(model: ModelFile, path: Path, dtype: str = "float32") -> None:
    """Write `model` to `path`, with its adapters merged and its matrices in `dtype`."""
    hub_model = convert_to_hub(model)
    config, encoder = hub_model.config, hub_model.encoder
    architecture = select_architecture(config)
    matrix_type, file_type = TYPES[dtype]
    writer = GGUFWriter(None, MODEL_ARCH_NAMES[architecture])
    writer.add_name(path.stem)
    writer.add_file_type(file_type)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    add_hyperparameters(writer, config)
    add_vocabulary(writer, json.loads(encoder.loaded_tokenizer.to_str()), config["vocab_size"])
    _add_special_tokens(writer, encoder)
    _add_chat_template(writer, encoder)
    _add_sampling_defaults(writer, encoder.sampling or SamplingDefaults())
    _write_file(writer, list(iterate_tensors(hub_model.tensors, config, architecture, matrix_type)), path)
