"""The back end on a Dask cluster."""

import distributed
import pytest

from tests.backends.torch.support import encoder, session
from tests.support import assert_match, run

devices = pytest.importorskip("flowrt.backends.torch.devices")


def test_only_a_worker_looks_for_the_device(monkeypatch):
    """The client may have no GPU, and a worker's own depends on which worker it is."""
    find, workers = devices.find_device, []

    def find_on_worker(*arguments):
        workers.append(distributed.get_worker().name)
        return find(*arguments)

    monkeypatch.setattr(devices, "find_device", find_on_worker)
    model, feeds = encoder()
    local = {"processes": False, "host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.Client(n_workers=1, **local) as client, session(model, scheduler=client) as s:
        assert_match(s.run(None, feeds), run(model, feeds, optimize=False))
    assert workers == [0]
