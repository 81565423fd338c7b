"""The manual's commands and code run, and commands print what the manual shows."""

import os
import re
import subprocess
import sys

import pytest

from tests.manual.pages import DOWNLOADS, SETUPS
from tests.manual.reader import ROOT, blocks
from tests.s3 import s3, s3_endpoint  # noqa: F401

pytestmark = pytest.mark.linux

WITH_TORCH = "docs/guides/gpu.md", "docs/guides/pytorch.md"
WITH_REAL_MODELS = "docs/guides/generation.md", "docs/guides/wafer.md"
NOT_FOLLOWED = {
    "docs/development/adding-an-operator.md",  # tests/conformance/test_pages.py runs it.
    "docs/guides/machines.md",  # tests/cli/test_machine.py runs its one command.
    "docs/performance.md",  # Its one command is a benchmark.
}


@pytest.fixture
def follow(s3, tmp_path):  # noqa: F811
    """In a process of its own, since pages register operators and start clusters."""

    def follow(page, online):
        program = f"import sys; sys.path.append({str(ROOT)!r}); from tests.manual import pages; "
        program += f"pages.follow({page!r}, {online})"
        environment = os.environ | {"BUCKET": s3}
        command, seconds = [sys.executable, "-c", program], 3600 if online else 600
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=seconds)

    return follow


def downloads(page):
    return any(re.search(DOWNLOADS, block.text) for block in blocks(page))


def test_every_page_with_a_block_is_followed():
    pages = [path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md")]
    assert set(filter(blocks, ["README.md", *pages])) == SETUPS.keys() | NOT_FOLLOWED


@pytest.mark.parametrize("page", SETUPS)
def test_without_downloads(follow, page):
    if page in WITH_TORCH:
        pytest.importorskip("torch")
    follow(page, online=False)


@pytest.mark.heavy
@pytest.mark.parametrize("page", [*filter(downloads, SETUPS), *WITH_REAL_MODELS])
def test_with_real_models(follow, page):
    if "contest" in page and "FLOWRT_TEST_DATA" not in os.environ:
        pytest.skip("FLOWRT_TEST_DATA does not name the outside data")
    follow(page, online=True)
