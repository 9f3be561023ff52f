"""Tiny models that transformers saves, and the outputs that it computes for them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import ByteLevelBPETokenizer

BERT_POSITION_COUNT = 24
BERT_VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "great", "awful", "film", "##s", "plot", ","]
BLOCK_SIZES = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 12}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<start>' + message['role'] + '\n' + message['content'] + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start>assistant\n' }}{% endif %}"
)
DECODER_CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
DECODER_SIZES = {
    "vocab_size": 260,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "max_position_embeddings": 128,
}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 55, 3), dtype=np.uint8))


def create_model(class_name, **options):
    """Return a model whose biases, scales and running statistics are random too."""
    transformers.logging.disable_progress_bar()
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**options)).eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            values = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(values.abs() + 0.5 if name.endswith("var") else values * (0.3 if tensor.ndim > 1 else 1))
    return model


def update_json(path, **values):
    path = Path(path)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def load_model(directory="model", class_name=None):
    """Return the model in float32, by default of the class that its config names."""
    class_name = class_name or transformers.AutoConfig.from_pretrained(directory).architectures[0]
    model_class = getattr(transformers, class_name)
    model, report = model_class.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], "transformers has initialized these at random"
    return model.requires_grad_(False)


def run_text_model(texts, directory="model"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=BERT_POSITION_COUNT, return_tensors="pt")
    return load_model(directory)(**inputs)[0].numpy()


def write_bert(class_name="BertForSequenceClassification", **options):
    sizes = {"vocab_size": len(BERT_VOCABULARY), "max_position_embeddings": BERT_POSITION_COUNT, "num_hidden_layers": 1}
    create_model(class_name, **BLOCK_SIZES, **sizes, **options).save_pretrained("model")
    Path("model/vocab.txt").write_text("\n".join(BERT_VOCABULARY))


def write_sentence_embedder():
    write_bert("BertModel")
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in paths.items()]
    Path("model/modules.json").write_text(json.dumps(modules))
    Path("model/1_Pooling").mkdir()
    update_json("model/1_Pooling/config.json", word_embedding_dimension=8, pooling_mode_mean_tokens=True)


def write_resnet():
    model = create_model(
        "ResNetForImageClassification", embedding_size=8, hidden_sizes=[32, 96], depths=[1, 1], num_labels=3
    )
    for module in model.modules():  # so that the features have unit scale, and a new head trains in a few steps
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model.train()(torch.randn(64, 3, 1, 1, generator=torch.Generator().manual_seed(0)).expand(-1, -1, 16, 16))
    model.save_pretrained("model")
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 16}, "crop_pct": 0.8}
    update_json("model/preprocessor_config.json", **processor, resample=3)
    update_json("model/preprocessor_config.json", image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225])


def write_gpt2(**options):
    """Write a GPT-2 with one token per byte, whose likely tokens are letters and depend on the position."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a"], 257, special_tokens=["<|endoftext|>"], show_progress=False)
    sizes = {"vocab_size": 257, "n_embd": 8, "n_head": 2, "n_layer": 2, "n_inner": 12, "n_positions": 32}
    model = create_model("GPT2LMHeadModel", **sizes, bos_token_id=0, eos_token_id=0, **options).requires_grad_(False)
    model.transformer.wte.weight[tokenizer.encode("abcdefghijklmnopqrstuvwxyz").ids] *= 4
    model.transformer.wpe.weight.mul_(8)
    model.transformer.ln_f.bias.zero_()
    model.save_pretrained("model")
    tokenizer.save_model("model")


def write_decoder(model_type="llama", directory="model", dtype=torch.float32, **options):
    """Write a chat model whose tokens are <start> (0), <end> (1) and the bytes. It has 2 more logits than tokens."""
    options = DECODER_SIZES | {"bos_token_id": None, "eos_token_id": 1} | options
    create_model(f"{DECODER_CLASSES[model_type]}ForCausalLM", **options).to(dtype).save_pretrained(directory)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a"], 258, special_tokens=["<start>", "<end>"], show_progress=False)
    tokenizer.save(f"{directory}/tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": CHAT_TEMPLATE}
    update_json(f"{directory}/tokenizer_config.json", **settings)
