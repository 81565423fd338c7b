"""Matrix products, and the layers that are mostly made of them."""
