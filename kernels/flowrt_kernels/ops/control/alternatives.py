"""Merge the specs of a value that may come from either of two places.

If's branches, a loop's iterations and the elements of a sequence all need this.
"""

from dataclasses import replace

from flowrt_kernels import sizes
from flowrt_kernels.specs import Spec


def either(a: Spec, b: Spec) -> Spec:
    """The facts that hold for both. ONNX's types are static, so either one's type will do."""
    if a.kind != b.kind:
        return _either_kind(a, b)
    if a.kind != "tensor":
        return replace(a, element=either(element_of(a), element_of(b)))
    if a.dtype is not None and b.dtype is not None and a.dtype != b.dtype:
        raise ValueError(f"a value must keep one type, got {a} and {b}")
    dtype = b.dtype if a.dtype is None else a.dtype
    if a.shape is None or b.shape is None or a.rank != b.rank:
        return Spec(dtype)
    pairs = zip(a.shape, b.shape, strict=True)
    return Spec(dtype, tuple(one if one == other else sizes.unknown() for one, other in pairs))


def _either_kind(a: Spec, b: Spec) -> Spec:
    for one, other in ((a, b), (b, a)):
        if one.kind == "optional":
            return replace(one, element=either(element_of(one), other))
    for one, other in ((a, b), (b, a)):
        if other.kind == "tensor" and other.dtype is None:  # nothing is known of `other`
            return type_only(one)
    raise ValueError(f"a value must keep one type, got {a} and {b}")


def covers(general: Spec, case: Spec) -> bool:
    """Whether every size that is known in `general` is the same in `case`."""
    both = either(general, case)
    if both.kind != general.kind:
        return False
    if general.kind != "tensor":
        return covers(element_of(general), element_of(both))
    if general.shape is None or both.shape is None:
        return general.shape is None
    pairs = zip(general.shape, both.shape, strict=True)
    return all(claimed == dim or sizes.is_unknown(claimed) for claimed, dim in pairs)


def type_only(spec: Spec) -> Spec:
    element = None if spec.element is None else type_only(spec.element)
    return replace(spec, shape=None, content=None, element=element)


def element_of(container: Spec) -> Spec:
    return Spec() if container.element is None else container.element


def sequence_of(element: Spec) -> Spec:
    return Spec(kind="sequence", element=replace(element, content=None))
