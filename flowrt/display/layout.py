"""Turn DOT into an image with the Graphviz inside pygraphviz.

It runs in a child process, because Graphviz is not thread-safe, cannot be interrupted, and lets
its font library write warnings straight to the terminal.
"""

import subprocess
import sys

from flowrt.errors import Fail

_SECONDS_ALLOWED = 120
_PROGRAM = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot"))
"""


def render(dot: str, file_format: str) -> bytes:
    # -P keeps a file in the current folder from being imported in the place of a library.
    command = [sys.executable, "-P", "-c", _PROGRAM, file_format]
    try:
        done = subprocess.run(
            command, input=dot.encode(), capture_output=True, timeout=_SECONDS_ALLOWED
        )
    except subprocess.TimeoutExpired:
        raise Fail(
            f"Graphviz did not lay out the picture in {_SECONDS_ALLOWED} s; "
            "expand less of it, or use the HTML report"
        ) from None
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Fail(f"Graphviz could not draw the picture (exit {done.returncode}): {last_line}")
    return done.stdout
