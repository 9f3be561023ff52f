"""The `generate` command."""

import sys
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from leafsolve.cli.common import DEVICE_OPTION, PluginPaths


def generate_text(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model file, a run directory, or a hub model's name or directory.")
    ],
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="A user's message, or the text to continue.")] = "",
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message of a chat.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt without the chat template.")] = False,
    length: Annotated[int, typer.Option(metavar="N", help="The maximum number of tokens to generate.")] = 500,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")] = None,
    temperature: Annotated[float | None, typer.Option(metavar="T", help="Divides the logits; 0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample the K most probable tokens; 0 is all.")] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Sample the fewest tokens whose probabilities sum to P.")
    ] = None,
    min_p: Annotated[
        float | None, typer.Option(metavar="P", help="Sample tokens of at least P times the largest probability.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="R", help="Above 1, penalizes the tokens that have occurred.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="S", help="The random seed for sampling.")] = 0,
    plugins: PluginPaths = None,
    device: Annotated[str, DEVICE_OPTION] = "auto",
) -> None:
    """Reply to a message with a chat model, or continue a text. Sampling options default to the model's own."""
    from leafsolve.base.terminal import escape_control_characters, warn
    from leafsolve.config.plugins import load_plugin
    from leafsolve.interop.pretrained import open_model
    from leafsolve.model.model import create_model
    from leafsolve.storage.model_file import read_model

    for plugin in plugins or ():
        load_plugin(plugin)
    is_file_name = Path(model).suffix == ".safetensors"  # which is not looked up on the hub if it is missing
    loaded = create_model(read_model(model) if is_file_name else open_model(model, log=warn), device)
    pieces = loaded.generate_stream(
        prompt, length, temperature, seed, system=system, raw=raw, stop=stop or (),
        top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty,
    )  # fmt: skip
    for piece in chain([] if loaded.text_generator.is_chat(raw) else [prompt], pieces, ["\n"]):
        print(escape_control_characters(piece) if sys.stdout.isatty() else piece, end="", flush=True)
