import numpy as np

from flowrt.device.work import ASSUMED_SIZE, byte_count, with_sizes
from flowrt.formats.load import load_model
from flowrt.graph.infer import infer_graph
from flowrt.partition.derived_sizes import derive_sizes
from flowrt.partition.variant import Variant, specialize
from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.specs import Spec
from tests.support import parse


def test_guesses_that_do_not_broadcast_still_give_an_estimate():
    a, b = sizes.symbol("a"), sizes.symbol("b")
    spec = Spec(FLOAT32, (sizes.broadcast(a, 2 * b),))
    assert byte_count(spec) == 4 * ASSUMED_SIZE
    assert with_sizes(spec, {"a": 3, "b": 3}).shape == spec.shape
    assert with_sizes(spec, {"a": 6, "b": 3}).shape == (6,)


def derived(text, given, **weights):
    graph = specialize(load_model(parse(text, **weights)), Variant())
    infer_graph(graph)
    return derive_sizes(graph, given), graph


def test_a_size_that_follows_from_the_inputs_is_not_guessed():
    found, graph = derived(
        """g (float[N] x) => (float[M] y) {
            n = Size(x) f = Cast<to=1>(n) r = Range(zero, f, half) y = Concat<axis=0>(r, x) }""",
        {"N": 300},
        zero=np.float32(0),
        half=np.float32(0.5),
    )
    assert with_sizes(graph.spec("y"), found.known).shape == (900,) and not found.guessed


def test_sizes_that_follow_from_a_guess_agree_with_it():
    found, graph = derived(
        """g (float[N] x) => (float[M] y) {
            i = NonZero(x) n = Size(i) f = Cast<to=1>(n) y = Range(zero, f, half) }""",
        {"N": 300},
        zero=np.float32(0),
        half=np.float32(0.5),
    )
    assert found.known == {"N": 300}
    assert with_sizes(graph.spec("y"), found.all).shape == (2 * ASSUMED_SIZE,)
