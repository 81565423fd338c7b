import pytest


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("FLOWRT_API_KEY", raising=False)
