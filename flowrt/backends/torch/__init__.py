"""The back end on PyTorch, whose builds bring each vendor's GPU kernels. See docs/guides/gpu.md.

Only `availability` can be imported without torch.
"""
