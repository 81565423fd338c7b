"""Read what an unfinished job has stored about itself."""

import json
from collections.abc import Callable, Set
from typing import Any

from flowrt.datasets.tables.storage import File
from flowrt.errors import Fail

State = dict[str, Any]


def read_state(
    file: File,
    newest: int,
    keys: Set[str],
    migrate: Callable[[State], State] = dict,
    *,
    overwrite: bool,
) -> State:
    """Empty if there is none, or if `overwrite` allows an unusable one to be discarded.

    A state that `migrate` cannot convert counts as damaged.
    """
    problem = "is damaged"
    try:
        state: State = json.loads(file.fs.cat_file(file.path))
        if state["version"] > newest:
            problem = "was written by a newer flowrt"
        elif isinstance(state["job"], dict) and state.keys() >= keys:
            return migrate(state)
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        pass
    if overwrite:
        return {}
    raise Fail(f"{file.name!r} {problem}; pass --overwrite to discard the unfinished job")
