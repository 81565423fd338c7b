"""Turn a conversation into a prompt with the model's chat template."""

import json
import os
import subprocess
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from flowrt.errors import InvalidArgument
from flowrt.pipelines.extras import require
from flowrt.pipelines.folder import ModelFolder
from flowrt.pipelines.tokenizer import Tokenizer
from flowrt_kernels.locks import ForkSafeLock

MAX_SECONDS = 5.0
MAX_BYTES = 2**30
MAX_CHARACTERS = 2**24

_SCRIPT = Path(__file__).with_name("template_process.py")
_TOKENS = "bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"


def find_template(folder: ModelFolder, tokenizer: Tokenizer) -> str | None:
    found = (
        folder.text("chat_template.jinja")
        or tokenizer.config.get("chat_template")
        or folder.json("chat_template.json").get("chat_template")
    )
    if isinstance(found, list):  # Several, with names.
        named = [each for each in found if isinstance(each, dict) and each.get("name") == "default"]
        found = named[0].get("template") if named else None
    return found if isinstance(found, str) else None


class ChatTemplate:
    """Renders in a process of its own, which starts on first use. Any thread may call it."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._source, self._tokenizer = source, tokenizer
        self._tokens = {role: text for role in _TOKENS if (text := tokenizer.special_token(role))}
        self._lock = ForkSafeLock()
        self._process: _Process | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return ChatTemplate, (self._source, self._tokenizer)

    def render(self, messages: Any) -> str:
        variables = {"messages": _checked(messages), "add_generation_prompt": True}
        variables |= {"tools": None, "documents": None, **self._tokens}
        try:
            request = json.dumps([self._source, variables], default=np.ndarray.tolist)
        except (TypeError, ValueError, RecursionError):
            raise InvalidArgument("messages may hold only what JSON can") from None
        if len(request) > MAX_CHARACTERS:
            raise InvalidArgument(f"the messages are over {MAX_CHARACTERS:,} characters as JSON")
        with self._lock:
            # A process that is interrupted or fails is not put back, so no reply goes astray.
            process, self._process = self._process, None
            if process is None or not process.is_usable():
                process = _Process()
            reply = process.ask(request)
            self._process = process
        if "error" in reply:
            raise InvalidArgument(f"the chat template failed: {reply['error']}")
        return reply["text"]

    def close(self) -> None:
        self._process = None


class _Process:
    def __init__(self) -> None:
        require("jinja2", "jinja2", "text")
        limits = json.dumps([MAX_SECONDS, MAX_BYTES, MAX_CHARACTERS])
        self._parent = os.getpid()
        self._child = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT, limits],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C in a terminal is for the parent.
        )
        self._stop = weakref.finalize(self, _stop, self._child, self._parent)

    def is_usable(self) -> bool:
        return self._parent == os.getpid() and self._child.poll() is None

    def ask(self, request: str) -> dict[str, str]:
        requests, replies, line = self._child.stdin, self._child.stdout, b""
        if requests and replies:
            with suppress(BrokenPipeError):
                requests.write(request.encode() + b"\n")
                requests.flush()
            line = replies.readline()
        if line.startswith(b"Timeout"):
            self._stop()
            return {"error": f"it took over {MAX_SECONDS:g} seconds"}
        if not line.endswith(b"\n"):
            status = self._child.wait()
            self._stop()
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            return {"error": f"its process {how}"}
        reply: dict[str, str] = json.loads(line)
        return reply


def _stop(child: subprocess.Popen[bytes], parent: int) -> None:
    if parent == os.getpid():
        with suppress(BrokenPipeError), child:
            child.kill()


def _checked(messages: Any) -> list[dict[str, Any]]:
    """With each content as one text. Tables give null for the keys that a message lacks."""
    if not len(messages):
        raise InvalidArgument("the list of messages is empty")
    checked = []
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidArgument(
                f"message {number} must be a mapping with a 'role' and a 'content'"
            )
        content = message.get("content")
        if isinstance(content, list | tuple | np.ndarray):
            texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
            if all(isinstance(text, str) for text in texts):
                content = "\n".join(map(str, texts))
        if not isinstance(content, str) and not (
            content is None and message["role"] == "assistant"
        ):
            raise InvalidArgument(f"the content of message {number} must be text, or parts of text")
        given = {key: value for key, value in message.items() if value is not None}
        checked.append(given | {"content": content or ""})
    return checked
