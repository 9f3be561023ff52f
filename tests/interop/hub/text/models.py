"""Tiny text encoders, saved by transformers."""

import json
import string
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.interop.hub.mutations import convert_directory

TEXTS = [
    "",
    "  ",
    " The\r\n cat\n",
    "  a b ",
    "NA",
    "null",
    "red\u200bblue \ufeffe\u0301 \xe9",
    "東京 🤗",
    "a <pad> b <mask> [SEP] c</s> [PAD]",
    "long text " * 20,
]
PAIRS = [*zip(TEXTS, TEXTS[3:] + TEXTS[:3], strict=True), (TEXTS[-1], TEXTS[-1] + "x")]
CHARACTERS = [*string.ascii_letters, *".,:<>\xe9東"]
MAX_LENGTH = 24


def create_tokenizer(model_type):
    def to_vocabulary(tokens):
        return {token: index for index, token in enumerate(tokens)}

    word_pieces = [*CHARACTERS, *(f"##{character}" for character in CHARACTERS), "the", "cat"]
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if model_type == "roberta":
        from tokenizers.pre_tokenizers import ByteLevel

        vocabulary = to_vocabulary([*special_tokens, *sorted(ByteLevel.alphabet()), "Ġc"])
        return transformers.RobertaTokenizer(vocabulary, [("Ġ", "c")], model_max_length=MAX_LENGTH)
    if model_type == "xlm-roberta":
        pieces = [(token, -1.0) for token in (*special_tokens, *CHARACTERS, "▁", "▁cat")]
        return transformers.XLMRobertaTokenizer(pieces, model_max_length=MAX_LENGTH)
    if model_type == "mpnet":
        vocabulary = to_vocabulary([*special_tokens, "[UNK]", *word_pieces])
        return transformers.MPNetTokenizer(vocabulary, model_max_length=MAX_LENGTH)
    tokenizer_class = transformers.BertTokenizer if model_type == "bert" else transformers.DistilBertTokenizer
    vocabulary = to_vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *word_pieces])
    return tokenizer_class(vocabulary, do_lower_case=False, model_max_length=MAX_LENGTH)


def write_model(model_type, head="", **options):
    """Write a model with random weights to the directory "model", and return it with its tokenizer."""
    tokenizer = create_tokenizer(model_type)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 32}
    sizes["hidden_dim" if model_type == "distilbert" else "intermediate_size"] = 12
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer) + 2, **sizes | options)
    model = getattr(transformers, f"AutoModel{head and 'For'}{head}").from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():  # small biases, so that the output depends on each token
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 0.4 * noise if parameter.ndim > 1 else 0.1 * noise + name.endswith("weight")
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    return model, tokenizer


def load_model(directory="model"):
    """Return the imported model on the reference backend, whose time is proportional to the padded batch."""
    model = convert_directory(directory)
    model.net.inference.batch_size = 12
    return model


def compute_logits(model, tokenizer, samples):
    with torch.no_grad():
        batches = (tokenizer([sample], truncation=True, return_tensors="pt") for sample in samples)
        return np.concatenate([model(**batch).logits.numpy() for batch in batches])


def update_json(file_name, **values):
    path = Path("model", file_name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def assert_agrees(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
