"""Lowers ops of fixed shapes to ONNX nodes."""
