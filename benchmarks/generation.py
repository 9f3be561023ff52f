"""Compares the speed of reading a prompt and of greedy decoding with transformers and llama.cpp."""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time

from benchmarks.harness import print_header, print_row, run_in_child

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(range(1000, 1500))  # token IDs
DECODED_TOKEN_COUNT = 48  # after a prompt of one token, as in llama-bench
ROUND_COUNT = 3
GGUF_TYPES = {"bfloat16": "float16", "int8": "int8"}  # of equal bytes per weight


def measure_rates(generate):
    """Return the tokens per second of the prompt and of decoding. `generate` takes a prompt and a token count."""

    def time_call(prompt, token_count):
        start = time.perf_counter()
        generate(prompt, token_count)
        return time.perf_counter() - start

    generate(PROMPT[:32], 2)
    return len(PROMPT) / time_call(PROMPT, 1), DECODED_TOKEN_COUNT / time_call(PROMPT[:1], DECODED_TOKEN_COUNT)


def measure_leafsolve(dtype):
    import leafsolve
    from leafsolve.interop.pretrained import Pretrained

    body = Pretrained(model=MODEL_NAME, dtype=dtype, lr_mult=0)
    source = body.source
    model = leafsolve.Model(leafsolve.Net([body], source.graph.input_shapes), source.preprocessing, source.task)

    def generate(prompt, token_count):
        tokens = list(prompt)
        for logits in model.text_generator.decoder.iterate_logits(tokens, token_count):
            tokens.append(int(logits.argmax()))

    return measure_rates(generate)


def measure_transformers():
    """Use float32, since PyTorch has no fast bfloat16 matmul on a CPU without instructions for it."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32)

    def generate(prompt, token_count):
        model.generate(torch.tensor([prompt]), min_new_tokens=token_count, max_new_tokens=token_count, do_sample=False)

    return measure_rates(generate)


def export_gguf(path, dtype):
    from leafsolve.interop.export import export_model
    from leafsolve.interop.pretrained import open_model

    export_model(open_model(MODEL_NAME), path, "gguf", dtype)


def measure_llama_cpp(path):
    sizes = ["-p", str(len(PROMPT)), "-n", str(DECODED_TOKEN_COUNT), "-t", str(os.cpu_count())]
    output = subprocess.check_output(["llama-bench", "-m", path, *sizes, "-r", "1", "-o", "json"])
    return [result["avg_ts"] for result in json.loads(output)]


def print_generation_table(round_count=ROUND_COUNT):
    """Print each peer's median rates. llama.cpp is included if `llama-bench` is on the PATH."""
    with tempfile.TemporaryDirectory() as directory:
        calls = {("transformers", "float32"): ["generation:measure_transformers"]}
        for dtype, gguf_type in GGUF_TYPES.items():
            calls["leafsolve", dtype] = ["generation:measure_leafsolve", dtype]
            if shutil.which("llama-bench"):
                run_in_child("generation:export_gguf", path := f"{directory}/{gguf_type}.gguf", gguf_type)
                calls["llama.cpp", gguf_type] = ["generation:measure_llama_cpp", path]
        rounds = [[run_in_child(*call) for call in calls.values()] for _ in range(round_count)]
    print_header("Program", "Weights", f"Prompt of {len(PROMPT)}, tokens/s", "Decoding, tokens/s")
    for titles, results in zip(calls, zip(*rounds, strict=True), strict=True):
        print_row(*titles, *map(statistics.median, zip(*results, strict=True)))
