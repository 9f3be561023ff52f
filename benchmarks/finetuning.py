"""Compares LoRA fine-tuning with transformers and PEFT: real tokens a second, and peak memory.

Each side has a process, which stops itself after every step. The sides take turns on the same batches, so that
background load affects all equally.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import get_peak_memory_mib, print_header, print_row, read_result, run_in_child, start_child

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 4
STEP_COUNT = 6  # that are timed, after one warm-up step
MEDIAN_LENGTH = 128
LENGTH_SIGMAS = {"equal": 0.0, "uneven": 0.9}  # of the log-normal distribution of the lengths
LENGTH_RANGE = 48, 768
WORDS = ("time", "water", "house", "people", "small", "light", "number", "world")  # one token each


def build_conversation(rng, word_count):
    """Return the messages of a prompt with a third of `word_count` words, and a reply with the rest."""
    words = rng.choice(WORDS, word_count)
    parts = zip(("user", "assistant"), np.split(words, [word_count // 3]), strict=True)
    return [{"role": role, "content": " ".join(part)} for role, part in parts]


def load_encoder():
    """Return a function from a conversation to its tokens up to the end of the reply, and its prompt's length."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def encode_conversation(messages):
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
        text = prompt + messages[-1]["content"] + tokenizer.eos_token
        return tokenizer.encode(text), len(tokenizer.encode(prompt))

    return encode_conversation


def write_conversations(directory):
    """Write a JSON Lines file for each length distribution, and return the token count of its timed batches."""
    encode_conversation, token_counts = load_encoder(), {}
    for name, sigma in LENGTH_SIGMAS.items():
        rng = np.random.default_rng(0)
        template_length = len(encode_conversation(build_conversation(rng, 9))[0]) - 9
        lengths = np.clip(MEDIAN_LENGTH * rng.lognormal(0, sigma, STEP_COUNT * BATCH_SIZE), *LENGTH_RANGE).astype(int)
        conversations = [build_conversation(rng, length - template_length) for length in lengths]
        token_counts[name] = sum(len(encode_conversation(messages)[0]) for messages in conversations)
        # The warm-up repeats the last batch, so the work that is still queued when timing starts and ends is equal.
        rows = ({"messages": messages} for messages in conversations[-BATCH_SIZE:] + conversations)
        Path(directory, f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return token_counts


def stop_process(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def train_leafsolve(config_path, precision):
    import leafsolve

    overrides = {
        "data.batch_size": BATCH_SIZE,
        "data.shuffle": False,
        "data.val": 0,
        "solver.iter_size": 1,
        "train.epochs": 1,
        "train.log_interval": 1,
    }
    with tempfile.TemporaryDirectory() as directory:
        overrides |= {"precision": precision} if precision else {}
        leafsolve.train(config_path, f"{directory}/run", overrides=overrides, callbacks=stop_process, quiet=True)
    return get_peak_memory_mib()


def train_peft(data_path, config_path):
    """Train in float32, with each batch padded to its longest conversation and labels on the replies."""
    import peft
    import torch
    import yaml
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    encode_conversation = load_encoder()
    samples = [encode_conversation(json.loads(line)["messages"]) for line in Path(data_path).read_text().splitlines()]
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lora = yaml.safe_load(Path(config_path).read_text())["net"][0]["lora"]
    options = peft.LoraConfig(r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear")
    model = peft.get_peft_model(base, options).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-4, fused=True)
    for start in range(0, len(samples), BATCH_SIZE):
        rows, prompt_lengths = zip(*samples[start : start + BATCH_SIZE], strict=True)
        tokens = pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-100)
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < torch.tensor(prompt_lengths)[:, None], -100)
        model(tokens.clamp(min=0), attention_mask=tokens >= 0, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stop_process()
    return get_peak_memory_mib()


def time_turn(process):
    """Let `process` run until it stops itself, and return the seconds."""
    start = time.perf_counter()
    process.send_signal(signal.SIGCONT)
    if os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED).si_code != os.CLD_STOPPED:
        raise RuntimeError(f"{process.args} ended before its last step")
    return time.perf_counter() - start


def run_in_turns(calls):
    """Return the seconds of the timed steps of each call, and its peak memory."""
    processes = []
    try:
        for call in calls:
            processes.append(start_child(*call))
            time_turn(processes[-1])
        seconds = np.sum([list(map(time_turn, processes)) for _ in range(STEP_COUNT)], axis=0)
        for process in processes:
            process.send_signal(signal.SIGCONT)
        return seconds, list(map(read_result, processes))
    finally:
        for process in processes:
            process.kill()


def print_finetuning_table():
    print_header("Lengths", "Trainer", "Tokens a second", "Ratio", "Peak memory, MiB", "Fraction")
    with tempfile.TemporaryDirectory() as directory:
        for name, token_count in run_in_child("finetuning:write_conversations", directory).items():
            data_path, config_path = f"{directory}/{name}.jsonl", f"{directory}/{name}.yaml"
            command = sys.executable, "-m", "leafsolve", "init", data_path, "--from", MODEL, "--out", config_path
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            calls = {
                "transformers with PEFT": ("finetuning:train_peft", data_path, config_path),
                "leafsolve, as `init` writes it": ("finetuning:train_leafsolve", config_path, None),
                "leafsolve in float32": ("finetuning:train_leafsolve", config_path, "float32"),
            }
            durations, peaks = run_in_turns(calls.values())
            for title, seconds, peak in zip(calls, durations, peaks, strict=True):
                print_row(name, title, token_count / seconds, durations[0] / seconds, peak, peak / peaks[0])
