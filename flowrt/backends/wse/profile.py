"""A wafer's constants, read from TOML, each with its source and how far to trust it."""

import difflib
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from flowrt.errors import InvalidArgument, NoSuchFile

VERSION = 1
GRADES = ("documented", "measured", "fitted", "assumed")
_MAX_FILE_BYTES = 64 * 1024


class Evidence(NamedTuple):
    grade: str
    source: str


def _between(least: float, most: float) -> Any:
    return field(metadata={"range": (least, most)})


@dataclass(frozen=True)
class Profile:
    """profiles/wse2.toml explains each constant."""

    name: str
    width: int = _between(1, 2048)
    height: int = _between(1, 2048)
    memory_bytes: int = _between(1, 2**30)
    clock_hz: float = _between(1, 1e12)
    colors: int = _between(7, 32)
    hop_cycles: float = _between(0, 1e6)
    ramp_cycles: float = _between(0, 1e6)
    multiply_add_cycles_32: float = _between(1e-6, 1e6)
    multiply_add_cycles_16: float = _between(1e-6, 1e6)
    element_cycles_32: float = _between(1e-6, 1e6)
    element_cycles_16: float = _between(1e-6, 1e6)
    function_cycles: float = _between(1e-6, 1e6)
    vector_setup_cycles: float = _between(0, 1e6)
    step_cycles: float = _between(0, 1e6)
    host_channels: int = _between(1, 2048)
    channel_bytes_per_second: float = _between(1, 1e15)
    host_latency_seconds: float = _between(0, 1e3)
    reload_seconds: float = _between(0, 1e3)
    evidence: Mapping[str, Evidence] = field(default_factory=dict, compare=False)

    @property
    def cores(self) -> int:
        return self.width * self.height

    def host_seconds(self, byte_count: float, channels: int | None = None) -> float:
        """How long these bytes occupy the link to the host."""
        return byte_count / (self.channel_bytes_per_second * (channels or self.channels))

    @property
    def channels(self) -> int:
        """Each channel feeds a row of its own."""
        return min(self.host_channels, self.height)


_CONSTANTS = {item.name: item for item in fields(Profile) if "range" in item.metadata}


@cache
def built_in(device: str) -> Profile:
    """The profile of "wse2" or "wse3"."""
    text = (resources.files(__package__) / "profiles" / f"{device}.toml").read_text("utf-8")
    return _parse(tomllib.loads(text), device, None if device == "wse2" else built_in("wse2"))


def read_profile(path: str, base: Profile) -> Profile:
    """A user's profile. The constants that it leaves out are those of `base`."""
    file = Path(path)
    if not file.is_file():
        raise NoSuchFile(f"the wafer profile {path!r} is not a file")
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES // 1024} KB")
        return _parse(tomllib.loads(file.read_text("utf-8-sig")), file.stem, base)
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"wafer profile {path!r}: it is not UTF-8 text") from error
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"wafer profile {path!r}: {error}") from error


def _parse(table: dict[str, Any], default_name: str, base: Profile | None) -> Profile:
    _check_version(table.pop("version", None))
    name = table.pop("name", default_name)
    if not isinstance(name, str):
        raise ValueError(f"name must be a string, got {name!r}")
    values: dict[str, Any] = {}
    evidence: dict[str, Evidence] = {}
    if base is not None:
        values = {key: getattr(base, key) for key in _CONSTANTS}
        evidence = dict.fromkeys(_CONSTANTS, Evidence("assumed", f"as for the {base.name}"))
    for key, entry in table.items():
        values[key], evidence[key] = _constant(key, entry)
    return Profile(name, **values, evidence=evidence)


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        found = "" if version is None else f", got {version!r}"
        raise ValueError(f"it must begin with `version = {VERSION}`{found}")
    if version > VERSION:
        raise ValueError(f"it has version {version}, and this flowrt reads up to {VERSION}")


def _constant(key: str, entry: Any) -> tuple[float, Evidence]:
    """An entry is a bare number, or a table with its value, grade and source."""
    if key not in _CONSTANTS:
        near = difflib.get_close_matches(key, _CONSTANTS, n=1)
        hint = f"did you mean {near[0]!r}?" if near else f"they are {', '.join(_CONSTANTS)}"
        raise ValueError(f"there is no constant {key!r}; {hint}")
    entry = entry if isinstance(entry, dict) else {"value": entry}
    if "value" not in entry or entry.keys() - {"value", "grade", "source"}:
        raise ValueError(f"{key} takes value, grade and source, got {', '.join(entry) or 'none'}")
    grade = entry.get("grade", "assumed")
    if grade not in GRADES:
        raise ValueError(f"the grade of {key} must be one of {', '.join(GRADES)}, got {grade!r}")
    return _number(key, entry["value"]), Evidence(grade, str(entry.get("source", "not given")))


def _number(key: str, value: Any) -> float:
    least, most = _CONSTANTS[key].metadata["range"]
    whole = _CONSTANTS[key].type is int
    if type(value) not in ((int,) if whole else (int, float)) or not least <= value <= most:
        kind = "a whole number" if whole else "a number"
        raise ValueError(f"{key} must be {kind} from {least:g} to {most:g}, got {value!r}")
    return int(value) if whole else float(value)
