import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from flowrt_kernels.ops.spatial import convolution
from tests.kernels.ops.nodes import Node, compute, draw, floats
from tests.support import assert_match, normal


@pytest.fixture(params=range(36))
def rng(request, monkeypatch):
    """Seeds, under block sizes that cut the work along each of its axes."""
    monkeypatch.setattr(convolution, "_BLOCK", (1, 150, 1500, 1 << 20)[request.param % 4])
    return np.random.default_rng(request.param)


def geometry(rng, rank):
    if rng.random() < 0.3:
        mode = str(rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"]))
        return {"strides": draw(rng, 1, 2, rank), "auto_pad": mode}
    names = {"strides": (1, 3, rank), "dilations": (1, 2, rank), "pads": (0, 2, 2 * rank)}
    return {name: draw(rng, *limits) for name, limits in names.items()}


def test_conv(rng):
    rank, batch, group, each, filters = draw(rng, 1, 3, 5)
    x = normal(batch, group * each, *draw(rng, 5, 8, rank))
    w = normal(group * filters, each, *draw(rng, 1, 3, rank))
    Node("Conv", x, w, normal(len(w)), group=group, **geometry(rng, rank)).matches()


def test_conv_transpose(rng):
    rank, batch, group, each, filters = draw(rng, 1, 3, 5)
    x = normal(batch, group * each, *draw(rng, 4, 6, rank))
    w, bias = normal(group * each, filters, *draw(rng, 2, 5, rank)), normal(group * filters)
    attributes = geometry(rng, rank)
    if "pads" in attributes:
        attributes["output_padding"] = tuple(int(rng.integers(s)) for s in attributes["strides"])
    Node("ConvTranspose", x, w, bias, group=group, **attributes).matches()


@pytest.mark.parametrize("size", [6, 7, 8, 9, 10])
@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
def test_conv_transpose_to_a_given_shape(size, auto_pad):
    x, w = normal(1, 2, 4), normal(2, 3, 3)
    Node("ConvTranspose", x, w, strides=(2,), output_shape=(size,), auto_pad=auto_pad).matches()


def test_same_conv_transpose_fills_a_stride_longer_than_the_kernel():
    x, w = floats([[1, 2]]), floats([[1]])
    (y,) = compute("ConvTranspose", x, w, floats(10), strides=(3,), auto_pad="SAME_UPPER")
    assert y.tolist() == [[[11, 10, 10, 12, 10, 10]]]


def test_col2im(rng):
    image, block = draw(rng, 5, 7, 2), draw(rng, 1, 3, 2)
    attributes = {"strides": draw(rng, 1, 3, 2), "dilations": (1, 2), "pads": draw(rng, 0, 2, 4)}
    (y,) = compute("Conv", normal(1, 1, *image), normal(1, 1, *block), **attributes)
    Node("Col2Im", normal(2, 3 * np.prod(block), y.size), image, block, **attributes).matches()


def test_deform_conv(rng):
    group, offset_group = draw(rng, 1, 2, 2)
    x, w = normal(2, 4, 6, 7), normal(6, 4 // group, *draw(rng, 1, 3, 2))
    attributes = {"strides": draw(rng, 1, 2, 2), "dilations": (2, 1), "pads": draw(rng, 0, 2, 4)}
    (y,) = compute("Conv", x, w, group=group, **attributes)
    taps = offset_group * w[0, 0].size
    offset, mask = 2 * normal(2, 2 * taps, *y.shape[2:]), normal(2, taps, *y.shape[2:])
    inputs = (x, w, offset, normal(6), mask)
    Node("DeformConv", *inputs, group=group, offset_group=offset_group, **attributes).matches()


@pytest.mark.parametrize("cut", [0, 1, 6])
def test_causal_conv_continues_across_chunks(cut):
    x, w, bias = normal(2, 3, 9), normal(3, 1, 3), normal(3)
    head, state = compute("CausalConvWithState", x[..., :cut], w, bias, dilation=2, outputs=2)
    (tail,) = compute("CausalConvWithState", x[..., cut:], w, bias, state, dilation=2)
    whole = compute("Conv", x, w, bias, group=3, dilations=(2,), pads=(4, 0))
    assert_match([np.concatenate([head, tail], axis=2)], whole)


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
class TestBothDirections:
    @pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
    def test_narrow_floats_are_rounded_once(self, name, dtype):
        inputs = [x.astype(dtype) for x in (normal(1, 8, 9), normal(8, 8, 3), normal(8))]
        (wide,) = compute(name, *(x.astype(np.float32) for x in inputs))
        assert_match(compute(name, *inputs), [wide.astype(dtype)], tolerance=0)

    def test_empty_batch(self, name):
        (y,) = compute(name, normal(0, 2, 5), normal(2, 2, 3), pads=(1, 1))
        assert y.shape == (0, 2, 5)

    def test_no_channels_leave_the_bias(self, name):
        w = normal(1, 0, 1) if name == "Conv" else normal(0, 1, 1)
        assert compute(name, normal(1, 0, 2), w, floats(7))[0].tolist() == [[[7, 7]]]

    def test_temporaries_are_bounded(self, name):
        x, w = normal(1, 4, 50_000), normal(4, 4, 101)  # 80 MB if unfolded at once
        tracemalloc.start()
        compute(name, x, w)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 16e6

    @pytest.mark.parametrize(
        ("shapes", "attributes", "message"),
        [
            ([(1, 3, 5), (2, 2, 3)], {}, "need 2 input channels"),
            ([(1, 2, 5), (2, 2, 3, 3)], {}, "one rank"),
            ([(1, 2, 5), (2, 2, 3), (1,)], {}, "bias must have shape"),
            ([(1, 2, 5), (2, 2, 3)], {"group": 0}, "group must divide"),
            ([(1, 2, 5), (2, 2, 3)], {"kernel_shape": (2,)}, "kernel_shape is"),
        ],
    )
    def test_bad_input_is_refused(self, name, shapes, attributes, message):
        with pytest.raises(ValueError, match=message):
            compute(name, *(normal(*shape) for shape in shapes), **attributes)


def test_an_image_smaller_than_the_kernel_is_refused():
    with pytest.raises(ValueError, match="must fit"):
        compute("Conv", normal(1, 1, 2), normal(1, 1, 3))
