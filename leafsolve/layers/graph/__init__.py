"""The `Graph` layer, which traces a graph of ONNX operators that is stored as plain data."""
