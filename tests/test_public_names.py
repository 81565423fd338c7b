import typing

import pytest

import flowrt
from tests import public_names


@pytest.fixture(scope="module")
def found():
    return public_names.current()


def test_all_that_was_public_still_works(found):
    assert public_names.broken(public_names.listed(), found) == []


def test_all_that_is_public_is_listed(found):
    unlisted = sorted({*found} - {*public_names.listed()})
    assert not unlisted, "to keep these for good, run: python -m tests.public_names"


@pytest.mark.parametrize(
    ("now", "works"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a=0, b=1, d=3, *, e=4, c=2, **more)", True),
        ("f(a, b=1, c=2)", True),
        ("g(a, b=1, *, c=2)", False),
        ("f(a, b=1)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, b=5, *, c=2)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, /, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(now, works):
    assert (not public_names.broken(["f(a, b=1, *, c=2)"], [now])) == works


def test_a_lost_key_is_not_covered_by_its_method():
    assert public_names.broken(["f()['key']"], ["f()"]) == ["f()['key']"]


def test_names_that_load_late_are_listed_and_their_annotations_resolve():
    assert {"Pipeline", "pipeline"} <= set(dir(flowrt))
    hints = typing.get_type_hints(flowrt.InferenceSession.profile)
    assert hints["return"].__name__ == "Trace"
    assert typing.get_type_hints(flowrt.InferenceSession)
