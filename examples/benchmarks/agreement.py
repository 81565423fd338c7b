"""Check flowrt's answer before its time is reported."""

import numpy as np

from flowrt.observe.compare import MATCH_TOLERANCE, largest_error

# One flipped rounding spreads through a quantized model, so two right runtimes differ. flowrt may
# be this many times as far from the float32 original as onnxruntime is.
MARGIN = 1.15


def require_match(name: str, ours: list, theirs: list) -> None:
    error = largest_error(ours, theirs)
    if not error <= MATCH_TOLERANCE:
        raise SystemExit(f"{name}: flowrt's outputs differ from onnxruntime's by {error:.2g}")


def distance(outputs: list, original: list) -> float:
    """The first output's root-mean-square error, in standard deviations of the original."""
    got, wanted = outputs[0].astype(np.float64), original[0].astype(np.float64)
    if got.shape != wanted.shape:
        return np.inf
    return float(np.sqrt(np.mean((got - wanted) ** 2)) / wanted.std())


def require_as_close(name: str, ours: list, theirs: list, original: list) -> str:
    """For a quantized model. Gives both distances from the original, as text."""
    our_distance, their_distance = distance(ours, original), distance(theirs, original)
    both = f"{our_distance:.3f}, {their_distance:.3f}"
    # A constant output can have a distance of 1, so a limit that high would prove nothing.
    if not MARGIN * their_distance < 1:
        raise SystemExit(f"{name}: onnxruntime is too far from float32 to judge by ({both})")
    if not our_distance <= MARGIN * their_distance:
        raise SystemExit(f"{name}: flowrt is further from float32 than onnxruntime is ({both})")
    return both
