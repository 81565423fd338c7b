"""flowrt's own names, without those that load on first use. ONNX Runtime has none of those."""

import flowrt

__all__ = [name for name in flowrt.__all__ if name in vars(flowrt)]
globals().update({name: vars(flowrt)[name] for name in __all__})
