"""Quantities in a form that people read at a glance."""


def _scaled(amount: float, units: tuple[str, ...]) -> str:
    # Ties round up, as in the report's script, whatever the error in a sum.
    amount *= 1 + 1e-12
    for unit in units[:-1]:
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:,.0f} {units[-1]}" if amount >= 999.5 else f"{amount:.3g} {units[-1]}"


def format_bytes(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB"))


def format_flops(count: float) -> str:
    return _scaled(count, ("FLOP", "kFLOP", "MFLOP", "GFLOP"))


def format_rate(per_second: float, unit: str) -> str:
    return _scaled(per_second, tuple(f"{prefix}{unit}/s" for prefix in ("", "k", "M", "G", "T")))


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("µs", "ms", "s"))
