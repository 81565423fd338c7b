"""Model-local functions are inlined, and mean what they would as calls."""

import numpy as np
import pytest

from flowrt import errors
from flowrt.formats import load_model
from flowrt.formats.onnx import builder, operators
from flowrt_kernels import registry
from tests.support import assert_match, normal, parse, run, run_onnxruntime

X = normal(2, 3, 4)


def with_functions(body, *functions, opset=18, outputs="float[] y"):
    header = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    text = f"g (float[2,3,4] x) => ({outputs}) {{ {body} }}"
    model = parse("\n".join([text, *(header + function for function in functions)]))
    model.opset_import.add(domain="local", version=1)
    return model


def tower(height, calls):
    """Functions F0 to F<height>, each calling the next `calls` times."""
    functions = [f"F{height} (v0) => (v1) {{ v1 = Neg(v0) }}"]
    for level in range(height):
        body = " ".join(f"v{i + 1} = local.F{level + 1}(v{i})" for i in range(calls))
        functions.append(f"F{level} (v0) => (v{calls}) {{ {body} }}")
    return with_functions("y = local.F0(x)", *functions)


def test_attributes_pass_through_nested_calls_with_defaults():
    model = with_functions(
        "a = local.Outer <slope = 0.5> (x)  b = local.Outer (a)  y = local.Bare (b)",
        "Outer <slope> (x) => (y) { a = local.Inner <k: float = @slope> (x)  y = Add(a, x) }",
        "Inner <k: float = 3.0> (x) => (y) { y = LeakyRelu <alpha: float = @k> (x) }",
        "Bare <k> (x) => (y) { y = LeakyRelu <alpha: float = @k> (x) }",
    )
    assert_match(run(model, {"x": X}), [np.where(X < 0, X * 1.5 * 4 * 0.01, X * 4)])


def test_a_function_has_its_own_opset():
    model = with_functions("y = local.F(x)", "F (a) => (b) { b = Softmax(a) }", opset=11)
    flat = np.exp(X) / np.exp(X).sum((1, 2), keepdims=True)
    assert_match(run(model, {"x": X}), [flat])


def test_overloads_are_told_apart():
    functions = "F (a) => (b) { b = Neg(a) }", "F (a) => (b) { b = Abs(a) }"
    model = with_functions("t = local.F:second(x)  y = local.F(t)", *functions)
    model.functions[1].overload = "second"
    assert_match(run(model, {"x": X}), [-abs(X)])


def test_omitted_inputs_and_outputs():
    model = with_functions(
        "zero = Constant <value_float = 0.0> ()  y = local.F(x, zero)",
        "F (a, low, high) => (b, c) { b = Clip(a, low, high)  c = Neg(b) }",
    )
    assert_match(run(model, {"x": X}), [np.maximum(X, 0)])


def test_a_function_may_return_an_input_a_constant_or_one_value_twice():
    model = with_functions(
        "p, q, r, s = local.F(x)",
        "F (a) => (a, b, b, k) { b = Neg(a)  k = Constant <value_int = 3> () }",
        outputs="p, q, r, s",
    )
    assert_match(run(model, {"x": X}), [X, -X, -X, np.array(3)])


def test_a_graph_argument_reads_the_callers_names():
    model = with_functions(
        "t = Abs(x)  y = local.F <branch = b () => (r) { r = Identity(t) }> (x)",
        """F <branch> (x) => (y) {
            t = Neg(x)
            c = Constant <value = bool {1}> ()
            y = If (c) <then_branch: graph = @branch, else_branch = e () => (r) { r = Abs(t) }>
        }""",
    )
    assert_match(run(model, {"x": X}), [abs(X)])


def test_a_function_cannot_see_its_callers_values():
    model = with_functions("y = local.F(x)", "F (a) => (b) { b = Add(a, x) }")
    with pytest.raises(errors.InvalidGraph, match=r"'F_0/Add_0' .* defines 'x'"):
        load_model(model)


def test_a_standard_operator_without_a_kernel_is_expanded(monkeypatch):
    model = parse("g (float[2,3,4] x) => (float[] y) { y = Selu <gamma = 2.0> (x) }")
    monkeypatch.delitem(registry.all_operators(), ("", "Selu"))
    assert len(load_model(model).graph) > 1
    assert_match(run(model, {"x": X}), run_onnxruntime(model, {"x": X}))


def test_recursion_is_refused():
    functions = "F (a) => (b) { b = local.G(a) }", "G (a) => (b) { b = local.F(a) }"
    with pytest.raises(errors.InvalidGraph, match=r"recursive: local\.F -> local\.G -> local\.F"):
        load_model(with_functions("y = local.F(x)", *functions))


def test_calls_nest_up_to_the_limit():
    assert len(load_model(tower(builder.MAX_CALL_DEPTH - 1, calls=1)).graph) == 1
    with pytest.raises(errors.InvalidGraph, match="nest past the limit of 100"):
        load_model(tower(builder.MAX_CALL_DEPTH, calls=1))


def test_calls_that_multiply_are_refused():
    with pytest.raises(errors.InvalidGraph, match="expand past the limit"):
        load_model(tower(60, calls=2))


def test_graph_arguments_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(operators, "MAX_INLINED_NODES", 4)
    model = with_functions(
        "y = local.F <b = b () => (s) { r = Neg(x)  s = Neg(r) }> (x)",
        "F <b> (c) => (y) { y = If (c) <then_branch: graph = @b, else_branch: graph = @b> }",
    )
    with pytest.raises(errors.InvalidGraph, match="expand past the limit"):
        load_model(model)
