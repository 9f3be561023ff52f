"""ONNX operators as functions of constants and traced arrays. `registry.py` imports every module here."""
