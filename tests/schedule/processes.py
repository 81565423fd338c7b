"""Run a program in a new Python, for tests of first use, exit and fork."""

import os
import subprocess
import sys
from textwrap import dedent

PRELUDE = """
import atexit, os, signal, sys, threading
import numpy as np, onnx.parser

x = np.linspace(0, 1, 32).reshape(4, 8)

def load(body="y = Atan(x)", kind="double", **options):
    import flowrt
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g ({kind}[N,8] x) => ({kind}[N,8] y) {{{body}}}'
    )
    return flowrt.InferenceSession(model, flowrt.SessionOptions(**options))

def on_import(module, action):
    done = []
    def hook(event, arguments):
        if event == "import" and arguments[0] == module and not done:
            done.append(True)
            action()
    sys.addaudithook(hook)
"""


def printed(program, **environment):
    """The words that it prints. It must exit by itself, with no error."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + dedent(program)],
        env={name: value for name, value in (os.environ | environment).items() if value},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()
