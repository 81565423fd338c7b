"""Measures the difference between two results, and says where it is largest."""

import math

import numpy as np

from flowrt_kernels.specs import Value, describe

MATCH_TOLERANCE = 1e-4


def largest_error(actual: Value, reference: Value) -> float:
    """The largest difference in any tensor, as a share of that tensor's largest finite value.

    It is infinite if the structure, a type or a shape differs, or anything that is not a float.
    """
    if isinstance(reference, dict):
        if not isinstance(actual, dict) or actual.keys() != reference.keys():
            return math.inf
        return largest_error(
            *(np.array([m[key] for key in reference]) for m in (actual, reference))
        )
    if isinstance(reference, list):
        if not isinstance(actual, list) or len(actual) != len(reference):
            return math.inf
        return max(map(largest_error, actual, reference), default=0.0)
    if not (isinstance(actual, np.ndarray) and isinstance(reference, np.ndarray)):
        return 0.0 if actual is reference else math.inf
    if (actual.dtype, actual.shape) != (reference.dtype, reference.shape):
        return math.inf
    if "float" not in reference.dtype.name:
        return 0.0 if np.array_equal(actual, reference) else math.inf
    got, wanted = actual.astype(np.float64), reference.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    difference = float(np.abs(got[finite] - wanted[finite]).max(initial=0))
    scale = float(np.abs(wanted[finite]).max(initial=0))
    return difference / scale if scale else math.inf if difference else 0.0


def cosine(actual: Value, reference: Value) -> float | None:
    """The cosine of the angle between two float tensors of one shape. None if they have none."""
    if not (isinstance(actual, np.ndarray) and isinstance(reference, np.ndarray)):
        return None
    if actual.shape != reference.shape or "float" not in reference.dtype.name:
        return None
    got, wanted = actual.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        found = float(got @ wanted / (np.linalg.norm(got) * np.linalg.norm(wanted)))
    return found if math.isfinite(found) else None


def worst_element(actual: Value, reference: Value) -> str:
    """Where two values that do not match are furthest apart, in words."""
    arrays = isinstance(actual, np.ndarray) and isinstance(reference, np.ndarray)
    if not arrays or (actual.dtype, actual.shape) != (reference.dtype, reference.shape):
        got, wanted = describe(actual), describe(reference)
        return f"{got} with other contents" if got == wanted else f"{got} instead of {wanted}"
    distance = np.asarray(actual != reference, np.float64)
    if "float" in reference.dtype.name or reference.dtype.kind in "iu":
        with np.errstate(all="ignore"):
            ours, theirs = actual.astype(np.float64), reference.astype(np.float64)
            same = (distance == 0) | (np.isnan(ours) & np.isnan(theirs))
            # Added to the flag, since large integers that differ may be one float64.
            apart = np.where(reference.dtype.kind in "iu", distance, 0) + np.abs(ours - theirs)
            distance = np.where(same, 0, np.nan_to_num(apart, nan=np.inf))
    index = np.unravel_index(np.argmax(distance), distance.shape)
    place = ",".join(map(str, index))
    return f"{actual[index]!s} instead of {reference[index]!s} at [{place}] of {describe(actual)}"
