"""The convolutions and matrix products of an ONNX model, with what can be fused into them."""
