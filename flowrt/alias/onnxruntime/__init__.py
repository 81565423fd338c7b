"""flowrt under ONNX Runtime's name. `install_as_onnxruntime` puts this folder on the path."""

# ruff: noqa: E402

import _flowrt_finder

import flowrt

# The import that is under way may not have gone through the finder.
_flowrt_finder.install()
_flowrt_finder.relocate(__spec__, None)
__file__, __path__ = str(__spec__.origin), list(__spec__.submodule_search_locations or ())

from . import capi as capi
from ._api import *  # noqa: F403
from ._providers import *  # noqa: F403
from ._tuning import *  # noqa: F403
from .capi import build_and_package_info as _build

__version__ = version = _build.__version__
package_name = _build.package_name
cuda_version = ""
flowrt_version = flowrt.__version__

SessionIOBinding = flowrt.IOBinding


def set_seed(seed: int) -> None:
    """Make the random operators that have no seed repeatable, in later sessions."""
    from flowrt_kernels.ops.other.random_numbers import set_default_seed

    set_default_seed(seed)


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"flowrt {flowrt_version}"
