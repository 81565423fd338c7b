import itertools

import numpy as np
import pytest

from flowrt_kernels import sizes
from flowrt_kernels.ops.spatial.windows import Window


@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_counts_are_those_of_sliding_the_window(ceil_mode):
    for k, s, d, before, after in itertools.product((1, 2, 3), (1, 2, 3), (1, 2), (0, 1), (0, 2)):
        window = Window.of((k,), (s,), (d,), (before, after), ceil_mode=ceil_mode)
        (symbolic,) = window.output_shape((sizes.symbol("n"),))
        for size in range(5, 9):
            ends = {start: start + (k - 1) * d + 1 for start in range(-before, 20, s)}
            if ceil_mode:
                count = sum(start < size and end - s < size + after for start, end in ends.items())
            else:
                count = sum(end <= size + after for end in ends.values())
            assert window.place((size,)).output == (count,)
            assert sizes.substitute(symbolic, {"n": size}) == count


@pytest.mark.parametrize(("mode", "before", "after"), [("SAME_UPPER", 1, 2), ("SAME_LOWER", 2, 1)])
def test_same_padding_allows_for_dilation(mode, before, after):
    assert Window.of((2,), None, (3,), None, mode).place((5,)) == ((before,), (after,), (5,))


def test_same_padding_is_never_negative():
    assert Window.of((1,), (4,), None, None, "SAME_LOWER").place((8,)) == ((0,), (0,), (2,))


def test_a_size_that_is_kept_stays_provably_equal():
    n = sizes.symbol("n")
    assert Window.of((3,), pads=(1, 1)).output_shape((n,)) == (n,)
    assert Window.of((4,), (2,), pads=(1, 1)).transposed_shape((n,)) == (2 * n,)


def test_adding_patches_counts_every_overlap():
    window, cells = Window.of((3,), (2,)), np.zeros(7)
    window.add_patches(cells, np.ones((3, 3)))
    assert cells.tolist() == [1, 1, 2, 1, 2, 1, 1]


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"strides": (0,)}, "strides must be 1 values of at least 1"),
        ({"dilations": (1, 1)}, "dilations must be"),
        ({"pads": (-1, 0)}, "pads must be"),
        ({"auto_pad": "SAME"}, "auto_pad must be one of"),
        ({"dilations": (9,)}, "must fit"),
    ],
)
def test_bad_attributes_are_refused(attributes, message):
    with pytest.raises(ValueError, match=message):
        Window.of((3,), **attributes).place((5,))
