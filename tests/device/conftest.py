import os

import pytest

import flowrt
from flowrt.device import backend
from tests.clusters import Cluster
from tests.device.opaque import Linked, Opaque


@pytest.fixture(autouse=True)
def opaque_devices(monkeypatch):
    monkeypatch.setattr(backend, "_factories", dict(backend._factories))
    monkeypatch.setattr(backend, "_providers", dict(backend._providers))
    flowrt.register_backend("opaque", Opaque, provider="OpaqueExecutionProvider")
    flowrt.register_backend("linked", Linked)


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        started.add_workers(2, PYTHONPATH=os.environ.get("PYTHONPATH", ""))
        yield started
    finally:
        started.close()
