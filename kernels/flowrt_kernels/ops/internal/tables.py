"""Any elementwise function of one tensor of bytes is a table of its 256 results."""

import numpy as np

from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.ops.common.row_rules import first_input
from flowrt_kernels.ops.internal.portable import DOMAIN
from flowrt_kernels.registry import op
from flowrt_kernels.specs import Spec


def every_code(dtype: DType) -> Array:
    """The 256 codes of int8 or uint8, in the order of a table's entries."""
    return np.arange(256, dtype=np.uint8).view(dtype)


@op(
    "Lookup",
    domain=DOMAIN,
    infer=lambda call: Spec(call[1].dtype, call[0].shape),
    rows=first_input,
    kind="elementwise",
)
def lookup(x: Array, table: Array, /) -> Array:
    """The entry of each byte. A negative code counts from the table's end."""
    return np.asarray(table.take(x.view(np.uint8)))
