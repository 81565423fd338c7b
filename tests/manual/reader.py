"""Follow a page of the manual as its reader would: each block in turn, in the current folder."""

import os
import re
import signal
import subprocess
import sysconfig
import tomllib
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import flowrt
from tests.clusters import eventually
from tests.ports import is_listening, spare_port

ROOT = Path(__file__).parents[2]

_NUMBER = r"-?\d[\d,.]*(e[+-]\d+)?( [kMGµm]?(B|FLOP|s)\b)?"


class Block(NamedTuple):
    language: str
    text: str


def blocks(page):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)
    return [Block(*each) for each in found if each[0] != "text"]


class Reader(ExitStack):
    """`names` are what Python blocks may take for granted. `replacements` edit every block."""

    def __init__(self):
        super().__init__()
        self.names = {"__name__": "__main__", "flowrt": flowrt, "np": np}
        self.replacements = {usual: str(spare_port()) for usual in ("8000", "8786", "8787")}
        self.unchecked = "flowrt (profile|bench|generate)"
        """The commands whose output depends on the machine, in more than its numbers."""
        self._server = self.enter_context(ExitStack())
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        os.environ.update(PATH=path, COLUMNS="200", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")

    def follow(self, block):
        text = re.sub(r"\\\n *", "", block.text)
        olds = "|".join(map(re.escape, self.replacements))
        text = re.sub(olds, lambda old: self.replacements[old[0]], text)
        print(f"--- {text}", flush=True)
        getattr(self, f"_{block.language}")(text)

    def _python(self, text):
        exec(text, self.names)

    def _c(self, text):
        Path("main.c").write_text(text, encoding="utf-8")

    def _toml(self, text):
        assert tomllib.loads(text)
        Path("block.toml").write_text(text, encoding="utf-8")

    def _sh(self, text):
        """The packages are installed already."""
        exports = ""
        for line in text.splitlines():
            if line.startswith("export "):
                exports += f"{line}\n"
            elif line.startswith("flowrt serve"):
                self._serve(line)
            elif line.endswith("&"):
                self._start(exports + line.removesuffix("&"), self)
                eventually(lambda: is_listening(int(self.replacements["8786"])))
            elif not line.startswith("pip install"):
                subprocess.run(["bash", "-c", exports + line], check=True)

    def _console(self, text):
        """Each shown line must be printed, apart from its numbers."""
        for session in re.split(r"^\$ ", text, flags=re.M)[1:]:
            command, *shown = session.splitlines()
            typed = "".join(f"{line[2:]}\n" for line in shown if line.startswith("> "))
            merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
            done = subprocess.run(["bash", "-c", command], input=typed, **merged)
            print(done.stdout, flush=True)
            fails = any(line.startswith(("flowrt: ", "At fault")) for line in shown)
            assert done.returncode == fails, command
            if not re.match(self.unchecked, command):
                printed = set(map(_without_numbers, done.stdout.splitlines())) | {"..."}
                assert [line for line in shown if _without_numbers(line) not in printed] == []

    def _serve(self, command):
        self._server.close()
        port = self.replacements["8000"]
        command += "" if "--port" in command else f" --port {port}"
        server = self._start(command, self._server)
        eventually(lambda: server.poll() is not None or _is_ready(port))
        assert server.poll() is None, command

    def _start(self, command, owner):
        process = subprocess.Popen(["bash", "-c", command], start_new_session=True)
        owner.callback(process.wait)
        owner.callback(_kill_group, process.pid)
        return process


def _without_numbers(line):
    return re.sub(_NUMBER, "0", " ".join(line.replace("─", "").split()))


def _is_ready(port):
    url = f"http://127.0.0.1:{port}/v2/health/ready"
    with suppress(OSError), urllib.request.urlopen(url, timeout=60):
        return True
    return False


def _kill_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
