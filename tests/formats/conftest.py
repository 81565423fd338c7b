import pytest

from flowrt.formats import load
from flowrt.formats.onnx import external


@pytest.fixture
def read_on_demand(monkeypatch):
    """Treat even small files as large ones are treated."""
    for module in (load, external):
        monkeypatch.setattr(module, "MAX_COPIED_BYTES", 0)
