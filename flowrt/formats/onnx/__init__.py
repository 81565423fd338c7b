"""Read and write ONNX's protobuf messages."""
