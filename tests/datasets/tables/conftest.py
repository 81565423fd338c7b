import pytest

from tests.s3 import s3, s3_endpoint

__all__ = ["s3", "s3_endpoint"]


@pytest.fixture(autouse=True)
def small_blocks(tmp_path, monkeypatch):
    """Rows straddle the blocks, and files are made in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("flowrt.datasets.tables.text.CHUNK_BYTES", 61)
    for module in ("arrays", "parquet", "memory", "writers"):
        monkeypatch.setattr(f"flowrt.datasets.tables.{module}.BLOCK_BYTES", 260)
