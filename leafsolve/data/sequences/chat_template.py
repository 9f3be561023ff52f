"""A model's chat template, which converts a list of messages to the text that the model reads."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from leafsolve.base.errors import InputError
from leafsolve.config import Options

Message = dict[str, Any]


class ConversationError(InputError):
    """One conversation is invalid. The message lacks its location."""


class RenderRequest(NamedTuple):
    """The arguments of `ChatTemplate.render`."""

    messages: Sequence[Mapping[str, Any]]
    add_generation_prompt: bool
    variables: dict[str, Any]


class ChatTemplate(Options):
    """A Jinja template with the variables, filters and tags that transformers provides."""

    source: str
    tool_source: str | None = None  # replaces `source` for a conversation with tools
    special_tokens: dict[str, str] = {}  # noqa: RUF012 (by variable name, such as eos_token)
    date: str | None = None  # in ISO format, for `strftime_now`; by default the current time

    @property
    def named_sources(self) -> dict[str, str]:
        """The templates by their names in transformers and llama.cpp."""
        return {"default": self.source} | ({"tool_use": self.tool_source} if self.tool_source else {})

    def render(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = False, /, **variables: Any
    ) -> str:
        """Return the text of `messages`, and with `add_generation_prompt` that which precedes the next reply."""
        (result,) = self.render_batch([RenderRequest(messages, add_generation_prompt, variables)])
        return get_rendered_text(result)

    def render_batch(self, requests: Sequence[RenderRequest]) -> list[str | ConversationError]:
        """Return the text or the error of each of `requests`, from one exchange with the sandbox."""
        lines = list(map(self._encode_request, requests))
        responses = _sandbox.send_requests([line for line in lines if isinstance(line, str)])
        return [
            _decode_response(next(responses), request) if isinstance(line, str) else line
            for line, request in zip(lines, requests, strict=True)
        ]

    def _encode_request(self, request: RenderRequest) -> str | ConversationError:
        messages, add_generation_prompt, variables = request
        source = self.tool_source if self.tool_source and variables.get("tools") else self.source
        defaults = {"tools": None, "documents": None, "add_generation_prompt": add_generation_prompt}
        try:
            return json.dumps([source, self.date, defaults | self.special_tokens | variables | {"messages": messages}])
        except (TypeError, ValueError, RecursionError) as error:
            return ConversationError(f"expected only JSON values in a conversation: {error}")


def _decode_response(response: Mapping[str, str], request: RenderRequest) -> str | ConversationError:
    if "failure" in response:
        raise InputError(f"the chat template {response['failure']}")
    if "rejection" in response:
        roles = ", ".join(dict.fromkeys(str(message.get("role")) for message in request.messages))
        return ConversationError(f"the chat template rejects it (roles {roles}): {response['rejection']}")
    return response["text"]


def get_rendered_text(result: str | ConversationError) -> str:
    """Return an item of the result of `render_batch`, or raise it if it is an error."""
    if isinstance(result, ConversationError):
        raise result
    return result


class _SandboxClient:
    """Starts the script `template_sandbox.py` on first use, and again after it has been terminated."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._stop_process)

    def _reset(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def send_requests(self, lines: Sequence[str]) -> Iterator[dict[str, str]]:
        """Return the script's response to each of `lines` of JSON."""
        if not lines:
            return iter(())
        with self._lock:
            command = [sys.executable, "-P", os.path.join(os.path.dirname(__file__), "template_sandbox.py")]
            # In its own session, it does not receive the Ctrl-C after which training saves a checkpoint.
            self._process = process = self._process or subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
            assert process.stdin and process.stdout
            responses: list[dict[str, str]] = []
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write("\n".join([*lines, "\n"]).encode())
                    process.stdin.flush()
                while len(responses) < len(lines) and (line := process.stdout.readline()).endswith(b"\n"):
                    responses.append(json.loads(line))
            finally:
                if len(responses) < len(lines):  # also after an interrupt, whose responses would answer the next batch
                    self._stop_process()
        if len(responses) == len(lines):
            return iter(responses)
        if process.returncode == -signal.SIGPROF:
            raise InputError("the chat template exceeds the time limit for one conversation")
        raise InputError(f"the process that renders the chat template exited with status {process.returncode}")

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


_sandbox = _SandboxClient()
