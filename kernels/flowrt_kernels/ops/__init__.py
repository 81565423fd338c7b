"""Every operator in plain NumPy, by family. Importing this package declares them all.

These kernels define the results that the vector kernels are tested against.
"""

import importlib
import pkgutil
from dataclasses import replace

from flowrt_kernels.registry import register, require_operator

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

# Other names that ONNX Runtime accepts for an operator, each with the version that it means.
_SYNONYMS = {
    ("DynamicSlice", ""): ("Slice", "", 10),
    ("GatherND", "com.microsoft"): ("GatherND", "", 11),
    ("GridSample", "com.microsoft"): ("GridSample", "", 16),
    ("TransposeMatMul", "com.microsoft"): ("FusedMatMul", "com.microsoft", 1),
    ("Trilu", "com.microsoft"): ("Trilu", "", 14),
}

for (_name, _domain), _original in _SYNONYMS.items():
    register(replace(require_operator(*_original), name=_name, domain=_domain, since=1))
