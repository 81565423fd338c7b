"""The error that lists every rule that a placement breaks."""

from flowrt.errors import InvalidArgument

_SHOWN = 10


class IllegalPlacement(InvalidArgument):
    """`faults` has a sentence for each broken rule."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        lines = ["the placement is illegal:", *self.faults[:_SHOWN]]
        if len(self.faults) > _SHOWN:
            lines.append(f"and {len(self.faults) - _SHOWN} more")
        return "\n  ".join(lines)
