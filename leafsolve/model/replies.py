"""The predictions of a chat model: its reply to each conversation."""

from collections.abc import Sequence
from typing import Any, TextIO

from leafsolve.base.csv_fields import escape_csv_field
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_list, warn
from leafsolve.data.chat.encoding import encode_conversation_prompt, parse_prompt_row
from leafsolve.data.chat.loading import RowErrors
from leafsolve.data.chat.reading import Row
from leafsolve.data.sequences.chat_template import ConversationError
from leafsolve.data.sources import open_source
from leafsolve.model.model import Model
from leafsolve.tasks.chat import ChatInput

MAX_REPLY_LENGTH = 2048  # tokens


def write_replies(file: TextIO, model: Model, data: Any) -> int:
    """Write the greedy reply to each row of `data` as CSV, with the column `id` if there is one. Return their count."""
    inputs = model.preprocessing.inputs
    assert isinstance(inputs, ChatInput)
    if isinstance(data, list):
        raise InputError(f"a chat model predicts for one file at a time, got {len(data)}")
    rows = inputs.read_rows(open_source(data))
    prompts = _encode_prompts(rows, inputs)
    id_names = ["id"] if any("id" in row.cells for row in rows) else []
    print("prediction", *id_names, sep=",", file=file)
    incomplete_locations = []
    for row, prompt in zip(rows, prompts, strict=True):
        with model.net.inference.lock:
            reply, token_count = model.text_generator.generate_greedy_reply(prompt, MAX_REPLY_LENGTH)
        cells = [reply, *(str(row.cells.get(name, "")) for name in id_names)]
        print(",".join(map(escape_csv_field, cells)) or '""', file=file, flush=True)
        if token_count == MAX_REPLY_LENGTH:
            incomplete_locations.append(row.location)
    if incomplete_locations:
        warn(f"{format_list(incomplete_locations)}: the reply has not ended after {MAX_REPLY_LENGTH:,} tokens")
    return len(rows)


def _encode_prompts(rows: Sequence[Row], inputs: ChatInput) -> list[list[int]]:
    """Return the tokens of each row's messages, without a final reply."""
    errors, prompts = RowErrors(rows), []
    for index, row in enumerate(rows):
        with errors.collect_error(index):
            conversation = parse_prompt_row(row.cells, inputs.dropped_keys)
            prompts.append(encode_conversation_prompt(inputs.text, conversation))
            if len(prompts[-1]) > inputs.text.length:
                raise ConversationError(
                    f"is too long: it has {len(prompts[-1]):,} tokens, and the model's context length is "
                    f"{inputs.text.length:,}"
                )
    errors.raise_errors()
    return prompts
