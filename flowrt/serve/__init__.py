"""Serve sessions and pipelines over HTTP. See docs/guides/serving.md."""

from importlib.util import find_spec as _find_spec

from flowrt.errors import Fail as _Fail

for _module in ("starlette", "uvicorn", "pydantic", "prometheus_client"):
    if _find_spec(_module) is None:
        raise _Fail(f"serving needs {_module}: run `pip install 'flowrt[serve]'`")

from flowrt.serve.app import create_app  # noqa: E402
from flowrt.serve.limits import Limits  # noqa: E402
from flowrt.serve.models.base import ModelEntry  # noqa: E402

__all__ = ["Limits", "ModelEntry", "create_app"]
