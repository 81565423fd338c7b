"""A library is pickled by name wherever it was installed, and the user's own code by value."""

import importlib
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from flowrt.schedule import serialization

SOURCES = {
    "a_library/__init__.py": "",
    "a_library/maths.py": (
        "import threading\nLOCK = threading.Lock()\n"
        "def double(x):\n    with LOCK:\n        return 2 * x\n"
    ),
    "my_helper.py": "def increment(x):\n    return x + 1\n",
    "my_kernel.py": (
        "import my_helper\nfrom a_library.maths import double\n"
        "def kernel(x):\n    return double(my_helper.increment(x))\n"
    ),
    # What an editable install of the user's project leaves.
    "mine.egg-info/SOURCES.txt": "my_helper.py\nmy_kernel.py\n",
    "mine.egg-info/top_level.txt": "my_helper\nmy_kernel\n",
    "mine-1.dist-info/RECORD": "__editable__.mine-1.pth,,\n",
}
RECORD = {"a_library-1.dist-info/RECORD": "a_library/__init__.py,,\na_library/maths.py,,\n"}


@pytest.mark.parametrize("layout", ["target", "zip", "site-packages"])
def test_only_the_users_modules_go_by_value(tmp_path, monkeypatch, layout):
    if layout == "zip":
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            for name, text in (SOURCES | RECORD).items():
                archive.writestr(name, text)
    else:
        for name, text in (SOURCES | RECORD if layout == "target" else SOURCES).items():
            apart = layout == "site-packages" and name.startswith("a_library")
            file = tmp_path / (layout if apart else "") / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    for entry in ("", "all.zip", "site-packages"):
        monkeypatch.syspath_prepend(tmp_path / entry)
    try:
        payload = serialization.dumps(importlib.import_module("my_kernel").kernel)
        for name in ("my_kernel", "my_helper"):
            monkeypatch.setitem(sys.modules, name, None)
        assert serialization.loads(payload)(3) == 8
    finally:
        monkeypatch.undo()
        for name in ("my_kernel", "my_helper", "a_library", "a_library.maths"):
            sys.modules.pop(name, None)


def test_a_session_pickles_with_its_libraries_on_pythonpath_and_no_records(tmp_path):
    for entry in os.scandir(sysconfig.get_path("purelib")):
        if not entry.name.endswith("-info"):
            (tmp_path / entry.name).symlink_to(entry.path)
    root = str(Path(__file__).parents[2])
    program = f"""
import pickle, flowrt
session = flowrt.InferenceSession({root!r} + "/flowrt/demo/digits.onnx")
assert pickle.loads(pickle.dumps(session)).get_inputs()[0].name == session.get_inputs()[0].name
"""
    paths = os.pathsep.join([root, f"{root}/kernels", str(tmp_path)])
    environment = os.environ | {"PYTHONPATH": paths}
    subprocess.run([sys.executable, "-S", "-c", program], env=environment, check=True, timeout=300)
