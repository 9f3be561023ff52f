"""Converts the tensors of a decoder for transformers to llama.cpp's names, layouts and types."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, MODEL_ARCH, GGMLQuantizationType, get_tensor_name_map, quants

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.base.stored_arrays import StoredArray, iterate_row_blocks
from leafsolve.interop.gguf.architecture import Config
from leafsolve.layers.rotary import RotaryScaling, compute_frequencies


class GgufTensor(NamedTuple):
    """A tensor whose data `encode` computes on demand."""

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    encode: Callable[[], Array]

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return quants.quant_shape_to_byte_shape(self.shape, self.type)


def _select_type(shape: tuple[int, ...], matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    """Vectors are float32. A matrix whose rows are not whole blocks of `matrix_type` is float16."""
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    return GGMLQuantizationType.F16 if shape[-1] % GGML_QUANT_SIZES[matrix_type][0] else matrix_type


def _interleave_rotary_pairs(rows: Array, head_size: int) -> Array:
    """Move the rows i and i + D / 2 of each head to 2i and 2i + 1, which llama.cpp's llama rotates together."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _encode_tensor(
    tensors: Mapping[str, StoredArray], name: str, tensor_type: GGMLQuantizationType, head_size: int | None
) -> Array:
    """Return the bytes of the tensor `name`, with its rotary pairs interleaved if `head_size` is set."""
    tensor = tensors[name]
    if head_size:
        tensor = _interleave_rotary_pairs(np.asarray(tensor, np.float32), head_size)
    try:
        with np.errstate(over="raise"):
            blocks = [quants.quantize(np.asarray(x, np.float32), tensor_type) for _, x in iterate_row_blocks(tensor)]
    except FloatingPointError as error:
        raise InputError(f"{name} exceeds the range of {tensor_type.name}: use --dtype bfloat16") from error
    return np.concatenate(blocks)


def _compute_frequency_divisors(config: Config) -> Array:
    """Return the factor by which the llama3 scaling lowers each rotary frequency."""
    rope = config["rope_parameters"]
    options = {key: rope[key] for key in ("factor", "low_freq_factor", "high_freq_factor")}
    scaling = RotaryScaling(type="llama3", original_length=rope["original_max_position_embeddings"], **options)
    get_frequencies = partial(compute_frequencies, config["head_dim"], rope["rope_theta"])
    return np.asarray(get_frequencies(None) / get_frequencies(scaling), np.float32)


def iterate_tensors(
    tensors: Mapping[str, StoredArray], config: Config, architecture: MODEL_ARCH, matrix_type: GGMLQuantizationType
) -> Iterator[GgufTensor]:
    """Yield the equivalent of each of `tensors`, which have transformers' names."""
    names = get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        is_interleaved = architecture == MODEL_ARCH.LLAMA and module.endswith(("q_proj", "k_proj"))
        tensor_type = _select_type(tensor.shape, matrix_type)
        encode = partial(_encode_tensor, tensors, name, tensor_type, config["head_dim"] if is_interleaved else None)
        yield GgufTensor(f"{names[module]}.{suffix}", tensor.shape, tensor_type, encode)
    if config["rope_parameters"]["rope_type"] == "llama3":
        divisors = _compute_frequency_divisors(config)
        yield GgufTensor("rope_freqs.weight", divisors.shape, GGMLQuantizationType.F32, divisors.copy)
