"""Python runs this at start-up in programs that inherit the stand-in through PYTHONPATH.

They may look for ONNX Runtime's files before they import it.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

import _flowrt_finder

_flowrt_finder.install()

# Run the sitecustomize that this one hides, if there is one.
_others = [entry for entry in sys.path if not _flowrt_finder.is_stand_in(entry)]
_hidden = PathFinder.find_spec("sitecustomize", _others)
if _hidden is not None and _hidden.loader is not None:
    sys.modules["sitecustomize"] = module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
