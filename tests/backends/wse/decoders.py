"""One small decoder in each of the forms that exporters give, with feeds for its next token."""

import numpy as np

from tests.support import normal, parse

CONFIG = {
    "num_hidden_layers": 3,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 50,
}
LAYERS, PAST = 3, 8

_HEADS = """
    qr{n} = Reshape(q{n}, heads) qh{n} = Transpose<perm=[0,2,1,3]>(qr{n})
    kr{n} = Reshape(k{n}, heads) kh{n} = Transpose<perm=[0,2,1,3]>(kr{n})
    vr{n} = Reshape(v{n}, heads) vh{n} = Transpose<perm=[0,2,1,3]>(vr{n})"""
_MERGED = " yt{n} = Transpose<perm=[0,2,1,3]>(yh{n}) y{n} = Reshape(yt{n}, whole)"
_GROUPED = """y{n}, keys{n}, values{n} = com.microsoft.GroupQueryAttention
    <num_heads=4, kv_num_heads=2, do_rotary=1, rotary_interleaved=%d>
    (q{n}, k{n}, v{n}, past_keys{n}, past_values{n}, last, length, cos, sin)"""
# Each form's attention, and its number of key heads.
FORMS = {
    "grouped": (_GROUPED % 0, 2),
    "interleaved": (_GROUPED % 1, 2),
    "standard": (
        """qe{n} = RotaryEmbedding<num_heads=4>(q{n}, cos, sin, position)
        ke{n} = RotaryEmbedding<num_heads=2>(k{n}, cos, sin, position)
        y{n}, keys{n}, values{n} = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>
        (qe{n}, ke{n}, v{n}, , past_keys{n}, past_values{n})""",
        2,
    ),
    "multi-head": (
        """qe{n} = com.microsoft.RotaryEmbedding(q{n}, position, cos, sin)
        y{n}, keys{n}, values{n} = com.microsoft.MultiHeadAttention<num_heads=4>
        (qe{n}, k{n}, v{n}, , , , past_keys{n}, past_values{n})""",
        4,
    ),
    "concat": (
        _HEADS
        + """
        keys{n} = Concat<axis=-2>(past_keys{n}, kh{n})
        values{n} = Concat<axis=-2>(past_values{n}, vh{n})
        kw{n} = Unsqueeze(keys{n}, two) kx{n} = Expand(kw{n}, twice) ka{n} = Reshape(kx{n}, all)
        vw{n} = Unsqueeze(values{n}, two) vx{n} = Expand(vw{n}, twice) va{n} = Reshape(vx{n}, all)
        kt{n} = Transpose<perm=[0,1,3,2]>(ka{n}) s{n} = MatMul(qh{n}, kt{n}) p{n} = Softmax(s{n})
        nan{n} = IsNaN(p{n}) safe{n} = Where(nan{n}, zero, p{n}) yh{n} = MatMul(safe{n}, va{n})"""
        + _MERGED,
        2,
    ),
}


def decoder(form, activation="Tanh"):
    attention, key_heads = FORMS[form]
    layer = f"""q{{n}} = MatMul(x{{n}}, wq{{n}}) k{{n}} = MatMul(x{{n}}, wk{{n}})
        v{{n}} = MatMul(x{{n}}, wv{{n}}) {attention}
        a{{n}} = {activation}(y{{n}}) x{{m}} = Add(a{{n}}, x{{n}})"""
    layers = " ".join(layer.format(n=n, m=n + 1) for n in range(LAYERS))
    caches = [f"{kind}{n}" for n in range(LAYERS) for kind in ("keys", "values")]
    past = ", ".join(f"float[N,{key_heads},P,8] past_{name}" for name in caches)
    present = ", ".join(f"float[N,{key_heads},T,8] {name}" for name in caches)
    widths = {"wq": 32, "wk": 8 * key_heads, "wv": 8 * key_heads}
    weights = {
        f"{name}{n}": normal(32, width, seed=3 * n + i) / 8
        for n in range(LAYERS)
        for i, (name, width) in enumerate(widths.items())
    }
    model = parse(
        f"""g (int64[N,S] ids, int64[N,S] position, int32[N] last, int32 length, {past})
        => (float[N,S,32] x{LAYERS}, {present}) {{ x0 = Gather(table, ids) {layers} }}""",
        opset=23,
        table=normal(50, 32),
        cos=normal(20, 4),
        sin=normal(20, 4, seed=1),
        heads=np.array([0, 0, -1, 8]),
        whole=np.array([0, 0, 32]),
        two=np.array([2]),
        twice=np.array([1, 1, 2, 1, 1]),
        all=np.array([0, 4, -1, 8]),
        zero=np.float32(0),
        **weights,
    )
    feeds = {f"past_{name}": normal(1, key_heads, PAST, 8, seed=n) for n, name in enumerate(caches)}
    feeds |= {"ids": np.array([[7]]), "position": np.array([[PAST]])}
    return model, feeds | {"last": np.int32([PAST]), "length": np.array(PAST + 1, np.int32)}
