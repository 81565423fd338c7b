"""A session says once that it is slow, and why."""

import numpy as np
import pytest

import flowrt
from flowrt_kernels.simd.compiler import integers
from tests.support import normal, options, parse

SLOW = "[slow] y = Tan(x)"
QUICK = "a = MatMul(x, x)\n y = Tanh(a)"
INTEGER = "y = ConvInteger(x, w)"


def branches(body):
    other = "else_branch = e () => (z) { z = Neg(x) }"
    return f"y = If<then_branch = t () => (r) {{ {body.replace('y =', 'r =')} }}, {other}>(c)"


def notices(caplog, body, side=2048, **fields):
    model = parse(f"g (float[{side},{side}] x, bool c) => (y) {{ {body} }}")
    flowrt.InferenceSession(model, options(**fields)).close()
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("body", [SLOW, branches(SLOW)])
def test_a_model_that_numpy_slows_is_named_with_its_nodes_and_reasons(caplog, body):
    (notice,) = notices(caplog, body)
    assert "of this model's time goes to operators that run in NumPy" in notice
    assert "1 Tan node ('slow'): Tan has no vector kernel" in notice


@pytest.mark.parametrize(
    ("body", "side", "fields"),
    [
        (QUICK, 2048, {}),
        (branches(QUICK), 2048, {}),
        ("a = MatMul(x, x)\n y = Tan(a)", 2048, {}),
        (SLOW, 64, {}),
        (SLOW, 2048, {"kernels": "numpy"}),
        (SLOW, 2048, {"log_severity_level": 3}),
    ],
)
def test_nothing_is_said_where_it_does_not_matter(caplog, body, side, fields):
    assert not notices(caplog, body, side, **fields)


def test_runs_and_new_providers_do_not_repeat_it(caplog):
    session = flowrt.InferenceSession(parse(f"g (float[N,4000000] x) => (y) {{ {SLOW} }}"))
    session.set_providers(["CPUExecutionProvider"])
    session.run(None, {"x": normal(0, 4000000)})
    assert caplog.text.count("run in NumPy") == 1


@pytest.mark.parametrize("has_instruction", [False, True])
def test_bfloat16_says_so_where_the_processor_lacks_it(caplog, monkeypatch, has_instruction):
    monkeypatch.setattr(integers, "HAS_BFLOAT16_PRODUCTS", has_instruction)
    said = notices(caplog, QUICK, precision="bfloat16")
    assert ["runs in float32" in notice for notice in said] == [True] * (not has_instruction)


@pytest.mark.parametrize("body", [INTEGER, branches(INTEGER).replace("Neg", "Cast<to=6>")])
@pytest.mark.parametrize("side", [8, 512])
def test_large_integer_convolutions_say_if_the_processor_slows_them(caplog, side, body):
    text = f"g (uint8[1,64,{side},{side}] x, bool c) => (y) {{ {body} }}"
    flowrt.InferenceSession(parse(text, w=np.ones((64, 64, 3, 3), np.int8))).close()
    is_slow = side > 8 and not integers.HAS_BYTE_PRODUCTS
    assert ["no byte products" in message for message in caplog.messages] == [True] * is_slow
