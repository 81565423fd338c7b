"""The arithmetic of operators that sum products. A multiply-add counts as two operations.

As is usual, a bias, an activation, a softmax and a mask are not counted.
"""

from math import prod

from flowrt_kernels.registry import FlopRule, Shapes


def matmul(node: Shapes) -> int:
    a, get = node.input(0), node.attributes.get
    transposed = get("transA") and len(a) > 1
    depth = a[-1] if not transposed else a[0] if get("transBatchA") else a[-2]
    return 2 * prod(node.output) * depth


def conv(node: Shapes, weights: int = 1) -> int:
    return 2 * prod(node.output) * prod(node.input(weights)[1:])


def conv_transpose(node: Shapes) -> int:
    return 2 * prod(node.input(0)) * prod(node.input(1)[1:])


def recurrent(node: Shapes) -> int:
    return 2 * prod(node.input(0)[:2]) * (prod(node.input(1)) + prod(node.input(2)))


def classical(node: Shapes) -> int:
    """Linear models and support vector machines multiply each row by every stored number."""
    stored = (node.attributes.get(name, ()) for name in ("coefficients", "support_vectors"))
    return 2 * node.output[0] * sum(map(len, stored))


def _attend(node: Shapes, query_width: int, new_keys: int, past: int) -> int:
    """Each query meets every key and every value, cached ones too. Input `past` is the cache."""
    keys = new_keys + (node.input(past)[-2] if node.input(past) else 0)
    return 2 * prod(node.output[:-1]) * keys * (query_width + node.output[-1])


def attention(node: Shapes, past: int = 4) -> int:
    return _attend(node, node.input(0)[-1], node.input(1)[-2], past)


def multi_head_attention(node: Shapes) -> int:
    """A packed input is [batch, tokens, heads, 2 or 3, width]."""
    query, key = node.input(0), node.input(1) or node.input(0)
    width = node.output[-1] if len(query) == 5 else query[-1]
    return _attend(node, width, key[1] if len(key) == 5 else key[-2], past=6)


def group_query_attention(node: Shapes) -> int:
    """Shapes do not say how much of a preallocated cache is in use, so all of it counts."""
    return _attend(node, node.output[-1], node.output[1], past=3)


def self_attention(past: int) -> FlopRule:
    """For operators that first project their input to queries, keys and values."""

    def count(node: Shapes) -> int:
        x, projected = node.input(0), node.input(1)[-1]
        query_width = (projected - node.output[-1]) // 2
        return 2 * prod(x) * projected + _attend(node, query_width, x[1], past)

    return count


def linear_attention(node: Shapes) -> int:
    """Each value updates the state and each query reads it. The delta rule reads it once more."""
    key_width: int = node.input(0)[-1] // node.attributes["q_num_heads"]
    rule = node.attributes.get("update_rule", "gated_delta")
    updates = prod(node.input(2)) * (2 if "delta" in rule else 1)
    return 2 * key_width * (updates + prod(node.output))
