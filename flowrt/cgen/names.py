"""Sanitizes text from a model into C identifiers and comments. It reaches C in no other way."""

import re

# With a prefix and a counter, this stays within the 63 characters that are significant in C99.
_LONGEST_STEM = 24
_LONGEST_COMMENT = 72


def stem(text: str, fallback: str) -> str:
    """Letters, digits and single underscores. A long name keeps its end, which differs most."""
    words = "_".join(re.findall(r"[A-Za-z0-9]+", text))
    return words[-_LONGEST_STEM:].strip("_") or fallback


def comment(text: str) -> str:
    """Without `*`, `?` and backslashes there is no end of comment, trigraph or joined line."""
    harmless = re.sub(r"[^A-Za-z0-9 _.,:;/~+=#()\[\]<>-]", "_", text)
    if len(harmless) > _LONGEST_COMMENT:
        return harmless[: _LONGEST_COMMENT - 3] + "..."
    return harmless


class Names:
    """The identifiers of one export. They differ in upper case too, since macros use that."""

    def __init__(self, *reserved: str) -> None:
        self._taken = {name.lower() for name in reserved}
        self._counts: dict[str, int] = {}

    def claim(self, role: str, text: str) -> str:
        """`role`, such as `in`, comes first, so the name is never a keyword or a library's."""
        name = wanted = f"{role}_{stem(text, 'value')}"
        while name.lower() in self._taken:
            count = self._counts[wanted] = self._counts.get(wanted, 1) + 1
            name = f"{wanted}_{count}"
        self._taken.add(name.lower())
        return name
