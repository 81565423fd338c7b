"""Make `import onnxruntime` give flowrt.

The alias is an ordinary package with its own distribution metadata, so `find_spec`, version
checks and spawned children, which inherit `sys.path`, all see it.
"""

import importlib
import sys
from pathlib import Path

ALIAS_FOLDER = str(Path(__file__).parents[1] / "alias")


def install_as_onnxruntime() -> None:
    """From here on, `import onnxruntime` gives flowrt. Modules that imported it keep theirs."""
    if hasattr(sys.modules.get("onnxruntime"), "flowrt_version"):
        return
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    sys.path.insert(0, ALIAS_FOLDER)
    importlib.import_module("onnxruntime")
