"""`flowrt generate`: stream a language model's text, or chat with it."""

from __future__ import annotations

import io
import re
import sys
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from flowrt.cli import flags
from flowrt.cli.output import notice
from flowrt.display.names import counted, printable
from flowrt.errors import InvalidArgument
from flowrt_kernels.interrupts import import_whole

if TYPE_CHECKING:
    from flowrt.pipelines.generation import Generate, Generation

# A terminal would obey these. Tabs and newlines are text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_USUAL_ANSWER = 256  # tokens


def generate(
    model: Annotated[str, Argument(help="A folder, hf://owner/repo, or an .onnx file in either.")],
    prompt: Annotated[
        str | None, Argument(help="Text to continue, or - for stdin. Leave it out for a chat.")
    ] = None,
    *,
    chat: Annotated[bool, Option("--chat", help="Answer PROMPT as a user's message.")] = False,
    system: Annotated[str | None, Option(help="A system message. It implies --chat.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="256 by default.")] = None,
    min_new_tokens: Annotated[int | None, Option(help="Do not stop before this many.")] = None,
    temperature: Annotated[float | None, Option(help="0, the default, is greedy.")] = None,
    top_k: Annotated[int | None, Option(help="Draw from this many likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Draw from this share of the probability.")] = None,
    seed: Annotated[int | None, Option(help="Makes the draws repeatable.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1, fewer repeats.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text.")] = None,
    context_length: Annotated[int | None, Option(help="In place of the model's own.")] = None,
    stats: Annotated[bool, Option("--stats", help="Report tokens and speed on stderr.")] = False,
    shared: flags.SessionFlags,
) -> None:
    """Stream a language model's text. Without a prompt, chat until Ctrl-D."""
    pipeline: Generate = import_whole("flowrt.pipelines.generation").Generate(
        model,
        shared.options(),
        context_length=context_length,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        repetition_penalty=repetition_penalty,
        stop=stop,
    )
    messages = [] if system is None else [{"role": "system", "content": system}]
    with pipeline:
        if prompt is None:
            _converse(pipeline, messages, max_new_tokens, stats)
            return
        text = _read_stdin() if prompt == "-" else prompt
        asked = [*messages, {"role": "user", "content": text}] if chat or messages else text
        _show(pipeline.submit(asked), stats)


def _read_stdin() -> str:
    try:
        return io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"the prompt on stdin is not UTF-8: {error}") from None


def _converse(
    pipeline: Generate, messages: list[dict[str, str]], max_new_tokens: int | None, stats: bool
) -> None:
    """In a terminal, the chat goes on after Ctrl-C in an answer, and after a refused message."""
    if not pipeline.has_chat_template:
        raise InvalidArgument("the model has no chat template, so give it a PROMPT to continue")
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import_whole("readline")
    room = min(max_new_tokens or _USUAL_ANSWER, pipeline.context_length // 4)
    while True:
        try:
            line = input("> " if interactive else "")
        except EOFError:
            return
        if not line.strip():
            continue
        question = {"role": "user", "content": line}
        try:
            generation = _ask(pipeline, messages, question, room)
        except InvalidArgument as error:
            if not interactive:
                raise
            notice(f"flowrt: {error}")
            continue
        try:
            _show(generation, stats)
        except KeyboardInterrupt:
            if not interactive:
                raise
        messages += question, {"role": "assistant", "content": generation.result()}


def _ask(
    pipeline: Generate, messages: list[dict[str, str]], question: dict[str, str], room: int
) -> Generation:
    """Drop the oldest turns from `messages` until the answer has `room` tokens, or none is left.

    A question that is refused drops nothing.
    """
    too_long = import_whole("flowrt.pipelines.generation.pipeline").PromptTooLong
    first = start = sum(message["role"] == "system" for message in messages)
    while True:
        is_alone = start == len(messages)
        try:
            generation = pipeline.submit([*messages[:first], *messages[start:], question])
        except too_long:
            if is_alone:
                raise
        else:
            if is_alone or generation.prompt_tokens + room <= pipeline.context_length:
                break
            generation.cancel()
        start += 2
    if dropped := (start - first) // 2:
        del messages[first:start]
        turns = counted(dropped, "turn")
        notice(f"flowrt: the context is full, so the chat forgets its oldest {turns}")
    return generation


def _show(generation: Generation, stats: bool) -> None:
    started, first, before = perf_counter(), 0.0, 0
    try:
        with generation:
            for piece in generation:
                if not first:
                    first, before = perf_counter(), generation.new_tokens
                if sys.stdout.isatty():
                    piece = _CONTROLS.sub(lambda control: printable(control[0]), piece)
                print(piece, end="", flush=True)
    finally:
        print()
    if stats and first:
        rate = (generation.new_tokens - before) / (perf_counter() - first)
        notice(
            f"{counted(generation.prompt_tokens, 'token')} of prompt "
            f"({generation.cached_tokens:,} cached) in {first - started:.2f} s, "
            f"then {counted(generation.new_tokens, 'token')} at {rate:.0f} a second"
        )
