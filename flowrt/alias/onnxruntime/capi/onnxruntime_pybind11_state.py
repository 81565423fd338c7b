"""Where ONNX Runtime keeps its exception classes."""

from flowrt.errors import *  # noqa: F403

from .._api import *  # noqa: F403
from .._providers import *  # noqa: F403
from .._tuning import *  # noqa: F403
