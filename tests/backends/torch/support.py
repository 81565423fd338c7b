"""The device under test, and models of each family. `FLOWRT_TEST_DEVICE=cuda` tests a GPU."""

import os

import numpy as np
import pytest

import flowrt
from tests.support import assert_match, normal, options, parse, run

torch = pytest.importorskip("torch", reason="it needs the `torch` extra")

DEVICE = os.environ.get("FLOWRT_TEST_DEVICE", "torch:cpu")
# A shape's third run is captured as a CUDA graph, and the fourth replays it.
RUNS = 1 if DEVICE == "torch:cpu" else 4


def session(model, device=DEVICE, **fields):
    """What the device refuses runs in NumPy, so that no vector kernel has to be compiled."""
    return flowrt.InferenceSession(model, options(device=device, kernels="numpy", **fields))


def refused(opened):
    """The operators left on the CPU, each with the reason."""
    nodes = opened.plan().graph.nodes.values()
    return {n["op"]: n["reason"] for n in nodes if n["device"] == "cpu:0" and n["op"] != "Transfer"}


def check(model, feeds, tolerance=1e-4, **fields):
    """The device takes every node, and matches the plain operators."""
    opened, expected = session(model, **fields), run(model, feeds, optimize=False)
    assert refused(opened) == {}
    for _ in range(RUNS):
        assert_match(opened.run(None, feeds), expected, tolerance)
    return opened


def convolutional():
    text = """g (float[N,3,H,W] x) => (y) {
        c = Conv<pads=[1,1,1,1]>(x, w)
        b = BatchNormalization(c, one, row, row, one)
        r = Relu(b)
        p = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(r)
        u = Resize<mode="linear">(p, "", twice)
        t = ConvTranspose<strides=[2,2], pads=[1,0,0,1]>(u, back)
        a = AveragePool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(t)
        m = GlobalAveragePool(a)
        f = Flatten(m)
        y = Gemm<transB=1>(f, dense, row)
    }"""
    weights = {"w": normal(4, 3, 3, 3), "back": normal(4, 2, 3, 3), "dense": normal(4, 2)}
    weights |= {"one": np.ones(4, "f"), "row": normal(4), "twice": np.float32([1, 1, 2, 2])}
    return parse(text, **weights), {"x": normal(2, 3, 10, 9)}


def encoder():
    text = """g (int64[N,S] ids, int64[N,S] mask) => (y) {
        shape = Shape(ids)
        length = Gather(shape, one)
        positions = Range(zero, length, one)
        words = Gather(table, ids)
        places = Gather(table, positions)
        e = Add(words, places)
        x = LayerNormalization(e, row, row)
        p = MatMul(x, w)
        q = Add(p, row)
        target = Concat<axis=0>(shape, heads)
        parted = Reshape(q, target)
        h = Transpose<perm=[0,2,1,3]>(parted)
        k = Transpose<perm=[0,2,3,1]>(parted)
        kept = Cast<to=9>(mask)
        flat = Where(kept, nothing, hidden)
        bias = Unsqueeze(flat, middle)
        s = MatMul(h, k)
        b = Add(s, bias)
        a = Softmax(b)
        o = MatMul(a, h)
        y = Gelu(o)
    }"""
    weights = {"table": normal(20, 8), "w": normal(8, 8) / 3, "row": normal(8), "zero": 0, "one": 1}
    weights |= {"heads": [2, 4], "middle": [1, 2]}
    weights |= {"nothing": np.float32(0), "hidden": np.float32(-np.inf)}
    ids, mask = np.arange(10).reshape(2, 5), np.array([[1] * 5, [1, 1, 1, 0, 0]])
    return parse(text, 20, **weights), {"ids": ids, "mask": mask}


def decoder(attributes=""):
    """One layer, as onnxruntime-genai writes it. It has 4 query heads and 2 key heads."""
    text = f"""g (int64[N,S] ids, int64[N,T] mask, float[N,2,P,16] keys, float[N,2,P,16] values)
            => (y, new_keys, new_values) {{
        counts = ReduceSum<keepdims=0>(mask, last)
        ends = Sub(counts, one)
        seqlens = Cast<to=6>(ends)
        shape = Shape(mask)
        length = Gather(shape, one)
        total = Cast<to=6>(length)
        e = Gather(table, ids)
        x = SimplifiedLayerNormalization(e, row)
        qkv = MatMul(x, w)
        y, new_keys, new_values = com.microsoft.GroupQueryAttention
            <num_heads=4, kv_num_heads=2, do_rotary=1 {attributes}>
            (qkv, "", "", keys, values, seqlens, total, cos, sin)
    }}"""
    angles = np.outer(np.arange(32), 0.5 ** np.arange(8)).astype(np.float32)
    weights = {"table": normal(20, 8), "row": normal(8), "w": normal(8, 128) / 3}
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles), "one": 1, "last": [1]}
    feeds = {"ids": np.array([[3], [7]]), "mask": np.array([[1] * 5, [1, 1, 1, 0, 0]])}
    feeds |= {"keys": normal(2, 2, 4, 16), "values": normal(2, 2, 4, 16, seed=1)}
    return parse(text, **weights), feeds


def recurrent(op="LSTM", attributes='direction="bidirectional"', lengths=None):
    gates, ways = {"LSTM": 4, "GRU": 3, "RNN": 1}[op], 1 + ("bidirectional" in attributes)
    declared, given = (", int32[N] lengths", "lengths") if lengths else ("", '""')
    text = f"""g (float[?,?,3] x, float[?,?,5] start {declared}) => (y, h) {{
        y, h = {op}<hidden_size=5, {attributes}>(x, w, r, b, {given}, start)
    }}"""
    weights = {"w": normal(ways, 5 * gates, 3), "r": normal(ways, 5 * gates, 5) / 2}
    feeds = {"x": normal(4, 3, 3), "start": normal(ways, 3, 5)}
    if "layout=1" in attributes:
        feeds = {name: array.swapaxes(0, 1) for name, array in feeds.items()}
    feeds |= {"lengths": np.int32(lengths)} if lengths else {}
    return parse(text, b=normal(ways, 10 * gates), **weights), feeds


FAMILIES = [convolutional, encoder, decoder, recurrent]
each_family = pytest.mark.parametrize("family", FAMILIES)
