"""`OrtValueVector`: the list of values that ONNX Runtime's lowest-level run takes and fills."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from flowrt.api.devices import OrtDevice, memory_named
from flowrt.api.ort_value import OrtValue, Target, deliver, destinations
from flowrt.errors import InvalidArgument

if TYPE_CHECKING:
    from flowrt.api.options import RunOptions
    from flowrt.api.session import InferenceSession


class OrtValueVector:
    def __init__(self, values: Iterable[OrtValue] = ()) -> None:
        self._values = list(values)

    def push_back(self, value: Any, /) -> None:
        """Add an OrtValue, or a tensor through DLPack."""
        self._values.append(value if isinstance(value, OrtValue) else OrtValue.from_dlpack(value))

    def element_type_at(self, idx: int) -> int:
        return self[idx].element_type()

    def dlpack_at(self, index: int, /) -> Any:
        return self[index].to_dlpack()

    def to_dlpacks(self, to_tensor: Callable[[Any], Any] | None) -> list[Any]:
        """Each value as a DLPack capsule, or as what `to_tensor` makes of that."""
        capsules = [value.to_dlpack() for value in self]
        return capsules if to_tensor is None else [*map(to_tensor, capsules)]

    def reserve(self, count: int, /) -> None:
        """A Python list manages its own capacity."""

    def shrink_to_fit(self) -> None:
        """A Python list manages its own capacity."""

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[OrtValue]:
        return iter(self._values)

    def __getitem__(self, index: int) -> OrtValue:
        return self._values[index]


def run_with_vectors(
    session: InferenceSession,
    run_options: RunOptions | None,
    feed_names: Sequence[str],
    feeds: OrtValueVector,
    fetch_names: Sequence[str],
    fetches: OrtValueVector,
    fetch_devices: Sequence[OrtDevice],
) -> None:
    if len(feed_names) != len(feeds):
        raise InvalidArgument(f"there are {len(feed_names)} feed names for {len(feeds)} feeds")
    if len(fetches) not in (0, len(fetch_names)):
        raise InvalidArgument(
            f"there are {len(fetch_names)} fetch names for {len(fetches)} fetches"
        )
    if not fetch_names:
        raise InvalidArgument("fetch_names must name at least one output")
    devices = dict(zip(fetch_names, map(memory_named, fetch_devices), strict=False))
    targets: list[Target] = [*fetches] or [devices.get(name) for name in fetch_names]
    named = dict(zip(feed_names, feeds, strict=True))
    results = session._run(fetch_names, named, run_options, destinations(fetch_names, targets))
    fetches._values = deliver(fetch_names, results, targets)
