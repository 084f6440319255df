"""From a host and a variant to an open ONNX Runtime session."""
