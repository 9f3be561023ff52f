"""GPT-2 (Radford et al., 2019)."""

from pydantic import PositiveInt

from leafsolve.interop.building import NetBuilder
from leafsolve.interop.hub import blocks
from leafsolve.interop.hub.declaration import Declaration, ModelInputs
from leafsolve.interop.hub.generation import load_generation_encoder
from leafsolve.interop.hub.heads import get_head_name
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.state_dict import StateDict
from leafsolve.tasks.language import TokenInput

MODULES = blocks.BlockModules(
    "h", ["attn.c_attn"], "attn.c_proj", "ln_1", "mlp.c_fc", "mlp.c_proj", "ln_2", is_transposed=True
)
DEFAULT_STOP_TOKEN = 50256
NO_EFFECT_KEYS = (
    *("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    *("n_ctx", "n_special", "n_vocab", "line_by_line", "predict_special_tokens"),  # which transformers no longer reads
    "reorder_and_upcast_attn",  # changes only the precision
    # The multiple-choice head
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
)


def declare_gpt2(repository: Repository) -> Declaration:
    config = repository.config
    config.ignore(*NO_EFFECT_KEYS)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.match_tensor("vocab_size", "wte.weight", 0)
    config.match_tensor("n_embd", "wte.weight", 1)
    config.match_tensor("n_positions", "wpe.weight", 0)
    config.match_tensor("n_inner", "h.0.mlp.c_fc.weight", 1)
    if get_head_name(config) not in ("", "LMHead"):
        config.reject("architectures", "supported: GPT2LMHeadModel, GPT2Model")
    is_tied = config.get("tie_word_embeddings", True)
    options = blocks.read_block_options(
        config, "n_layer", "n_head", ("activation_function", "gelu_new"), ("layer_norm_epsilon", 1e-5)
    )._replace(causal=True)
    length = config.get("n_positions", 1024, PositiveInt)
    encoder = load_generation_encoder(repository, length, DEFAULT_STOP_TOKEN, "GPT2Tokenizer")

    def build_net(builder: NetBuilder, state_dict: StateDict) -> None:
        for index in state_dict.find_indices("h.{}.ln_1"):  # the causal masks that older versions saved
            state_dict.discard(f"h.{index}.attn.bias", f"h.{index}.attn.masked_bias")
        token_table = state_dict.pop_matrix("wte.weight")
        blocks.add_token_embedding(builder, token_table)
        blocks.add_position_embedding(builder, state_dict.pop_tensor("wpe.weight"))
        blocks.add_blocks(builder, state_dict, MODULES, options)
        blocks.add_norm(builder, state_dict.pop_module("ln_f"), options.eps)
        blocks.add_language_head(builder, state_dict, token_table, is_tied)

    inputs = ModelInputs(TokenInput(text=encoder, any_length=True), {"data": (1, encoder.length)})
    return Declaration(inputs, build_net, tensor_prefix="transformer")
