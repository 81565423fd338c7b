"""Names from a model: their scopes, and how to show them as plain text."""

_MOST_SCOPES = 12


def split_scopes(name: str) -> list[str]:
    """``["/a", "/b", "/Add"]`` for ``/a/b/Add``. Dots divide a name that has no slash."""
    mark = "/" if "/" in name else "."
    parts: list[str] = []
    start = 0
    while len(parts) < _MOST_SCOPES and (end := name.find(mark, start + 1)) > 0:
        parts.append(name[start:end])
        start = end
    return [*parts, name[start:]]


def printable(text: str) -> str:
    """Spell out control characters, which XML forbids and a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shorten(text: str, length: int) -> str:
    """Cut out the middle, since both ends of a name tell it from its neighbours."""
    if len(text) <= length:
        return text
    return f"{text[: length // 3]}…{text[-(length - length // 3 - 1) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
