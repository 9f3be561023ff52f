"""A script that renders chat templates: it answers each line of JSON on standard input with one on standard output.

An empty line ends a batch of requests, which is read before any response is written, so that the pipes cannot deadlock.

Jinja's sandbox keeps a template from running code, but not from looping or allocating without end. The resource limits
of this process do. It imports nothing from the package, so that it starts quickly.
"""

import json
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from itertools import takewhile
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

CPU_TIMEOUT_SECONDS = 2  # for one request
MAX_MEMORY_BYTES = 2**30
MAX_ADDED_CHARACTERS = 2**20  # by which a text may exceed `MAX_EXPANSION` times its request
MAX_EXPANSION = 16


class GenerationTag(Extension):
    """`{% generation %}`, with which a template delimits a reply. It renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_render_body"), [], [], body).set_lineno(line_number)

    def _render_body(self, caller: Callable[[], str]) -> str:
        return caller()


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def format_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The filter `tojson` of transformers, which unlike Jinja's does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=8)
def compile_template(source: str) -> Template:
    """Compile `source` with the settings of transformers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = format_json
    environment.globals["raise_exception"] = raise_exception
    return environment.from_string(source)


def answer_request(line: bytes) -> dict[str, str]:
    """Return `text`, or `rejection` if the template raises for these variables, or `failure` if it is unusable."""
    try:
        source, date, variables = json.loads(line)
        now = datetime.fromisoformat(date) if date else datetime.now()
        text = compile_template(source).render(variables, strftime_now=lambda pattern: now.strftime(pattern))
    except TemplateSyntaxError as error:
        return {"failure": f"has a syntax error in line {error.lineno}: {error.message}"}
    except MemoryError:
        return {"failure": f"exceeds the memory limit of {MAX_MEMORY_BYTES:,} bytes"}
    except Exception as error:  # an expression can raise any type
        return {"rejection": str(error)[:300]}
    if len(text) > MAX_EXPANSION * len(line) + MAX_ADDED_CHARACTERS:
        return {"failure": f"renders {len(text):,} characters from an input of {len(line):,}"}
    return {"text": text}


def serve_requests() -> None:
    with suppress(ValueError, OSError):  # the limit is lower already, or macOS does not support it
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which terminates the process, even within a call to C
    while lines := list(takewhile(bytes.strip, sys.stdin.buffer)):
        for line in lines:
            signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
            sys.stdout.write(json.dumps(answer_request(line)) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    serve_requests()
