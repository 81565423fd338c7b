"""A script that renders chat templates: a line of JSON in, and a line of JSON out.

A template is code from a model's author. Jinja's sandbox keeps it from Python, but not from looping
forever or filling the memory, and only a process can be stopped at any point. It imports nothing
of flowrt, so that it starts quickly.
"""

import faulthandler
import json
import sys
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(Extension):
    """transformers marks the assistant's text with `{% generation %}`, for training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _strftime_now(pattern: str) -> str:
    return datetime.now().astimezone().strftime(pattern)


@cache
def _compile(source: str) -> Template:
    """With the options, filter and functions that templates are written for in transformers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment.from_string(source)


def _render(source: str, variables: dict[str, Any], most_characters: int) -> dict[str, str]:
    pieces, length = [], 0
    try:
        for piece in _compile(source).generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > most_characters:
                return {"error": f"it gave over {most_characters:,} characters"}
    except MemoryError:
        return {"error": "it took too much memory"}
    except Exception as error:
        return {"error": str(error)[:500]}
    return {"text": "".join(pieces)}


def main(seconds: float, most_bytes: int, most_characters: int) -> None:
    with suppress(ImportError, ValueError):  # Windows and macOS have no such limit.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    for line in sys.stdin:
        # The watchdog needs no GIL, so it also ends a long call such as `9 ** 9 ** 9`.
        # Its report, which starts with "Timeout", takes the place of the reply.
        faulthandler.dump_traceback_later(seconds, file=sys.stdout, exit=True)
        source, variables = json.loads(line)
        reply = json.dumps(_render(source, variables, most_characters))
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.write(reply + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
