"""Where ONNX Runtime defines its Python classes."""

from flowrt import InferenceSession, IOBinding, OrtDevice, OrtDeviceVendorId, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtDeviceVendorId", "OrtValue"]
