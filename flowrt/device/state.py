"""State is a caller's buffer that is bound to both an input and an output, such as a cache."""

import copy
from collections.abc import Collection, Mapping

import numpy as np
from numpy.lib.array_utils import byte_bounds

from flowrt_kernels.dtypes import Array
from flowrt_kernels.simd.runtime.recording import address_of_data
from flowrt_kernels.specs import Value


def find_state(
    pairs: Collection[tuple[str, str]], feeds: Mapping[str, Value], targets: Mapping[str, Value]
) -> dict[str, str]:
    """The (input, output) pairs that are bound to one buffer, which nothing else bound overlaps."""
    bound = [(n, a) for n, value in [*feeds.items(), *targets.items()] for a in _arrays(value)]
    # In order of address, arrays that overlap are neighbours.
    groups: list[list[tuple[str, Array]]] = []
    reach = 0
    for (start, end), index in sorted((_bounds(a), i) for i, (_, a) in enumerate(bound)):
        if start >= reach:
            groups.append([])
        groups[-1].append(bound[index])
        reach = max(reach, end)
    state = {}
    for (source, fed), (result, target) in (group for group in groups if len(group) == 2):
        paired = (
            (source, result) in pairs and fed is feeds[source] and target is targets.get(result)
        )
        if paired and target.flags.writeable and same_elements(fed, target):
            state[source] = result
    return state


def same_elements(one: Array, other: Array) -> bool:
    """Whether they are views of the same memory, both in C order."""
    alike = one.dtype == other.dtype and one.shape == other.shape
    dense = one.flags.c_contiguous and other.flags.c_contiguous
    return alike and dense and address_of_data(one) == address_of_data(other)


def detached(value: Value, buffers: Collection[Array]) -> Value:
    """The value, or a copy if it is a view of state, which the next run will change."""
    shared = any(np.may_share_memory(a, buffer) for a in _arrays(value) for buffer in buffers)
    return copy.deepcopy(value) if shared else value


def _bounds(array: Array) -> tuple[int, int]:
    """`byte_bounds` takes microseconds, and a decoder binds a hundred arrays for each token."""
    if not array.flags.c_contiguous:
        return byte_bounds(array)
    start = address_of_data(array)
    return start, start + array.nbytes


def _arrays(value: Value) -> list[Array]:
    if isinstance(value, list):
        return [array for item in value for array in _arrays(item)]
    return [value] if isinstance(value, np.ndarray) and value.size else []
