"""Sessions on small wafers, and helpers that the wafer's tests share."""

import numpy as np

import flowrt
from tests.support import normal, options, parse

EVERYTHING = {"*": "wse"}


def fabric(folder, width, height, memory=43_008, **constants):
    path = folder / f"{width}x{height}.toml"
    entries = {"version": 1, "width": width, "height": height, "memory_bytes": memory} | constants
    path.write_text("".join(f"{key} = {value}\n" for key, value in entries.items()))
    return path


def on_wafer(model, **fields):
    """A session in which the wafer gets every node that it accepts, however small the model."""
    return flowrt.InferenceSession(model, options(placement=EVERYTHING, **fields))


def only_floorplan(session, feeds=None):
    (floorplan,) = session.plan(feeds).floorplans.values()
    return floorplan


def arrangement(session, feeds=None):
    return only_floorplan(session, feeds)._arrangement


def host_nodes(session, feeds=None):
    """The reason for each node that is on the CPU, by operator."""
    nodes = session.plan(feeds).graph.nodes.values()
    return {n["op"]: n["reason"] for n in nodes if n["device"] == "cpu:0" and n["op"] != "Transfer"}


def convnet():
    """A residual block, a pool and a classifier, with feeds."""
    model = parse(
        """g (float[N,3,10,10] x) => (float[N,7] y) {
            [stem] a = Conv<pads=[1,1,1,1]>(x, w1, b1)
            [stem_relu] r = Relu(a)
            [depthwise] c = Conv<pads=[1,1,1,1], group=6>(r, w2)
            [skip] s = Add(c, r)
            [pool] p = MaxPool<kernel_shape=[3,3], strides=[2,2]>(s)
            [mean] m = GlobalAveragePool(p)
            [flatten] f = Flatten(m)
            [classify] g = Gemm<transB=1>(f, w3, b3)
            [softmax] y = LogSoftmax(g) }""",
        w1=normal(6, 3, 3, 3),
        b1=normal(6),
        w2=normal(6, 1, 3, 3),
        w3=normal(7, 6),
        b3=normal(7),
    )
    return model, {"x": normal(3, 3, 10, 10)}


def encoder(batch=2, length=6):
    """A transformer layer with two heads and a mask, with feeds."""
    model = parse(
        """g (float[N,S,16] x, float[N,1,1,S] mask) => (float[N,S,16] y) {
            q = MatMul(x, wq) qh = Reshape(q, heads) qt = Transpose<perm=[0,2,1,3]>(qh)
            k = MatMul(x, wk) kh = Reshape(k, heads) kt = Transpose<perm=[0,2,3,1]>(kh)
            v = MatMul(x, wv) vh = Reshape(v, heads) vt = Transpose<perm=[0,2,1,3]>(vh)
            s = MatMul(qt, kt) scaled = Mul(s, scale) masked = Add(scaled, mask)
            p = Softmax(masked) o = MatMul(p, vt)
            ot = Transpose<perm=[0,2,1,3]>(o) joined = Reshape(ot, whole)
            r = Add(joined, x) n = LayerNormalization(r, gain, bias)
            u = MatMul(n, up) h = Gelu(u) d = MatMul(h, down) y = Add(d, n) }""",
        opset=20,
        **{name: normal(16, 16, seed=seed) / 4 for seed, name in enumerate(("wq", "wk", "wv"))},
        heads=np.array([0, 0, 2, 8]),
        whole=np.array([0, 0, 16]),
        gain=normal(16),
        bias=normal(16, seed=1),
        scale=np.float32(8**-0.5),
        up=normal(16, 32),
        down=normal(32, 16),
    )
    mask = np.where(np.arange(length) > np.arange(batch)[:, None] + 2, -np.inf, 0)
    return model, {"x": normal(batch, length, 16), "mask": np.float32(mask)[:, None, None]}


def embedder():
    """BERT's beginning: three looked-up tables are added, and a product follows."""
    return parse(
        """g (int64[N,S] ids) => (float[N,S,512] y) {
            a = Gather(words, ids) b = Gather(types, ids) c = Gather(places, ids)
            [add] ab = Add(a, b) [add_1] abc = Add(ab, c) [dense] y = MatMul(abc, w) }""",
        **{name: normal(9, 512, seed=n) for n, name in enumerate(("words", "types", "places"))},
        w=normal(512, 512),
    )


def detector():
    """YOLOv8's head on two scales. Its anchors count in floats up to each feature map's sizes."""
    scale = """
        f{n} = Conv<strides=[{stride},{stride}]>({source}, w{n})
        flat{n} = Reshape(f{n}, by_channel)
        shape{n} = Shape(f{n}) h{n} = Gather(shape{n}, two) v{n} = Gather(shape{n}, three)
        hf{n} = Cast<to=1>(h{n}) vf{n} = Cast<to=1>(v{n})
        ys{n} = Range(zero, hf{n}, one) xs{n} = Range(zero, vf{n}, one)
        yc{n} = Add(ys{n}, half) xc{n} = Add(xs{n}, half)
        rows{n} = Shape(yc{n}) columns{n} = Shape(xc{n})
        grid{n} = Concat<axis=0>(rows{n}, columns{n})
        column{n} = Reshape(yc{n}, as_column)
        yg{n} = Expand(column{n}, grid{n}) xg{n} = Expand(xc{n}, grid{n})
        yr{n} = Reshape(yg{n}, as_row) xr{n} = Reshape(xg{n}, as_row)
        points{n} = Concat<axis=0>(xr{n}, yr{n})"""
    scales = scale.format(n=0, stride=4, source="x") + scale.format(n=1, stride=2, source="f0")
    return parse(
        f"""g (float[N,3,H,W] x) => (float[N,7,A] y) {{ {scales}
            joined = Concat<axis=2>(flat0, flat1) anchors = Concat<axis=1>(points0, points1)
            near, far, classes = Split<axis=1>(joined, parts)
            low = Sub(anchors, near) high = Add(anchors, far) scores = Sigmoid(classes)
            y = Concat<axis=1>(low, high, scores) }}""",
        w0=normal(7, 3, 4, 4),
        w1=normal(7, 7, 2, 2),
        by_channel=np.array([0, 7, -1]),
        as_column=np.array([-1, 1]),
        as_row=np.array([1, -1]),
        parts=np.array([2, 2, 3]),
        two=np.int64(2),
        three=np.int64(3),
        zero=np.float32(0),
        half=np.float32(0.5),
        one=np.float32(1),
    )
