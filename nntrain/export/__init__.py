"""Exports a trained model as an ONNX graph, from raw columns or pixels to class labels or values in target units."""
