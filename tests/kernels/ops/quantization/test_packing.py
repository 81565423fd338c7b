import numpy as np
import pytest

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, codes


def packed_row(row, radix, size, word_bits):
    """The definition, in Python's unbounded integers."""
    width = (radix**size - 1).bit_length()
    stream = sum(code * radix ** (at % size) << at // size * width for at, code in enumerate(row))
    bits = -(-len(row) // size) * width
    return [stream >> at & 2**word_bits - 1 for at in range(0, bits, word_bits)]


@pytest.mark.parametrize(("radix", "size"), [(2, 1), (8, 1), (256, 1), (3, 5), (3, 39), (256, 7)])
@pytest.mark.parametrize(("output_type", "word_bits"), [(2, 8), (12, 32)])
@pytest.mark.parametrize("count", [0, 43])
def test_pack_follows_the_definition_and_unpack_undoes_it(
    radix, size, output_type, word_bits, count
):
    x = codes(np.uint8, count, 3, limit=radix - 1)
    spelling = (
        {"radix": radix, "group_size": size} if size > 1 else {"bits": radix.bit_length() - 1}
    )
    (y,) = Node("Pack", x, opset=29, axis=0, output_type=output_type, **spelling).run()
    assert y.T.tolist() == [packed_row(row, radix, size, word_bits) for row in x.T.tolist()]
    (back,) = Node("Unpack", y, np.int64(count), opset=29, axis=-2, **spelling).run()
    np.testing.assert_array_equal(back, x, strict=True)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("Pack", [[8]], {"bits": 3}, "below 8"),
        ("Pack", [[1]], {"bits": 3, "radix": 3}, "either bits"),
        ("Pack", [[1]], {"radix": 3, "group_size": 10**12}, r"below 2\^63"),
        ("Unpack", [[1], 10**15], {"bits": 3}, "words, got 1"),
        ("Unpack", [[243], 5], {"radix": 3, "group_size": 5}, r"below 3\^5"),
    ],
)
def test_bad_input_is_refused(name, inputs, attributes, message):
    with pytest.raises(FlowrtError, match=message):
        Node(name, np.uint8(inputs[0]), *inputs[1:], opset=29, **attributes).run()
