import logging
import sys
from types import SimpleNamespace

import pytest

from flowrt.cli import main


@pytest.fixture
def flowrt_command(monkeypatch, capsys, tmp_path):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    logger, compiles = logging.getLogger("flowrt"), logging.getLogger("flowrt.compile")
    monkeypatch.setattr(logger, "handlers", [])
    levels = {each: each.level for each in (logger, compiles)}
    compiles.setLevel(logging.WARNING)  # Whether a kernel compiles depends on earlier tests.

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["flowrt", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        printed = capsys.readouterr()
        return SimpleNamespace(code=stopped.value.code, out=printed.out, err=printed.err)

    yield command
    for each, level in levels.items():  # The command sets a level for the whole process.
        each.setLevel(level)
