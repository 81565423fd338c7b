from types import SimpleNamespace

from flowrt.schedule.cluster import downloads


def test_a_cache_is_listed_before_its_watch_for_the_clients_death_starts(monkeypatch, tmp_path):
    listed = []
    loop = SimpleNamespace(add_callback=lambda _: listed.extend(downloads._caches.values()))
    worker = SimpleNamespace(address="worker", local_directory=tmp_path, loop=loop)
    monkeypatch.setattr(downloads, "get_worker", lambda: worker)
    monkeypatch.setattr(downloads, "_caches", {})
    cache = downloads.WorkerCache.of("client")
    assert listed == [cache]
