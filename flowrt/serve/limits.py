"""How much a server accepts. Past a limit it refuses at once, so that its memory stays bounded."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields

from flowrt.api.options import whole_number
from flowrt.errors import InvalidArgument

MIB = 2**20
_UNITS = {"": 1, "KiB": 2**10, "MiB": MIB, "GiB": 2**30}


@dataclass(frozen=True, kw_only=True)
class Limits:
    body_bytes: int = 64 * MIB
    """One request's body, both as sent and once decompressed."""
    held_bytes: int = 512 * MIB
    """The bodies of all unanswered requests together. It is never less than `body_bytes`."""
    body_seconds: int = 60
    """The time that a body may take to arrive."""
    tensor_bytes: int = 256 * MIB
    """The tensors of one request together, and likewise those of one reply."""
    request_rows: int = 2048
    """The texts or images in one request to a pipeline."""
    queue: int = 256
    """The requests that may wait for each model."""
    batch_rows: int = 64
    """Requests are merged up to this many rows. A larger request runs alone."""
    batch_tokens: int = 4096
    """Texts are merged up to about this many tokens."""

    def __post_init__(self) -> None:
        for field in fields(self):
            whole_number(f"the limit {field.name}", getattr(self, field.name), least=1)


def parse_limits(arguments: Iterable[str]) -> Limits:
    """From texts such as "queue=64" and "body_bytes=8MiB"."""
    names, given = [field.name for field in fields(Limits)], {}
    for argument in arguments:
        found = re.fullmatch(r"([\w-]+)=([0-9]{1,15}) ?(|KiB|MiB|GiB)", argument)
        if found is None or (name := found[1].replace("-", "_")) not in names:
            raise InvalidArgument(
                f"--limit takes LIMIT=N, where N may end in KiB, MiB or GiB, got {argument!r}; "
                f"the limits are {', '.join(names)}"
            )
        given[name] = int(found[2]) * _UNITS[found[3]]
    return Limits(**given)
