"""State is a caller's buffer that is bound to both an input and an output, such as a cache."""

import copy
from collections.abc import Collection, Mapping

import numpy as np
from numpy.lib.array_utils import byte_bounds

from flowrt.device.tensors import DeviceTensor
from flowrt_kernels.dtypes import Array
from flowrt_kernels.simd.runtime.recording import address_of_data
from flowrt_kernels.specs import Value

Buffer = Array | DeviceTensor


def find_state(
    pairs: Collection[tuple[str, str]], feeds: Mapping[str, Value], targets: Mapping[str, Value]
) -> dict[str, str]:
    """The (input, output) pairs that are bound to one buffer, which nothing else bound overlaps."""
    bound = [(n, a) for n, value in [*feeds.items(), *targets.items()] for a in _arrays(value)]
    # In order of address, arrays that overlap are neighbours.
    groups: list[list[tuple[str, Buffer]]] = []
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
        writable = not isinstance(target, np.ndarray) or target.flags.writeable
        if paired and writable and same_elements(fed, target):
            state[source] = result
    return state


def same_elements(one: Buffer, other: Buffer) -> bool:
    """Whether they are views of the same memory, both in C order."""
    alike = one.dtype == other.dtype and one.shape == other.shape
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return alike and type(one) is type(other) and _bounds(one) == _bounds(other)
    dense = one.flags.c_contiguous and other.flags.c_contiguous
    return alike and dense and address_of_data(one) == address_of_data(other)


def detached(value: Value, buffers: Collection[Buffer]) -> Value:
    """The value, or a copy if it is a view of state, which the next run will change."""
    arrays = [array for array in _arrays(value) if isinstance(array, np.ndarray)]
    shared = any(_may_overlap(array, buffer) for array in arrays for buffer in buffers)
    return copy.deepcopy(value) if shared else value


def _may_overlap(array: Array, buffer: Buffer) -> bool:
    if isinstance(buffer, np.ndarray):
        return bool(np.may_share_memory(array, buffer))
    # A device's memory may be the host's.
    (start, end), (low, high) = _bounds(array), _bounds(buffer)
    return start < high and low < end


def _bounds(array: Buffer) -> tuple[int, int]:
    """`byte_bounds` takes microseconds, and a decoder binds a hundred arrays for each token."""
    if not isinstance(array, np.ndarray):
        return array.address, array.address + array.nbytes
    if not array.flags.c_contiguous:
        return byte_bounds(array)
    start = address_of_data(array)
    return start, start + array.nbytes


def _arrays(value: Value) -> list[Buffer]:
    if isinstance(value, list):
        return [array for item in value for array in _arrays(item)]
    return [value] if isinstance(value, (np.ndarray, DeviceTensor)) and value.size else []
