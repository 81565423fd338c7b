"""Each operator as a short function on torch's tensors. Importing this package registers them."""

from flowrt.backends.torch.lowerings import (
    attention,
    indexing,
    movement,
    pointwise,
    products,
    recurrent,
    spatial,
    statistics,
)

__all__ = [
    "attention",
    "indexing",
    "movement",
    "pointwise",
    "products",
    "recurrent",
    "spatial",
    "statistics",
]
