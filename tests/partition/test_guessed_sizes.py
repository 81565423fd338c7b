from flowrt.device.work import ASSUMED_SIZE, byte_count, with_sizes
from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.specs import Spec


def test_guesses_that_do_not_broadcast_still_give_an_estimate():
    a, b = sizes.symbol("a"), sizes.symbol("b")
    spec = Spec(FLOAT32, (sizes.broadcast(a, 2 * b),))
    assert byte_count(spec) == 4 * ASSUMED_SIZE
    assert with_sizes(spec, {"a": 3, "b": 3}).shape == spec.shape
    assert with_sizes(spec, {"a": 6, "b": 3}).shape == (6,)
