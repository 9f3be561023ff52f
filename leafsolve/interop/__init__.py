"""Conversion from and to other frameworks: Caffe, ONNX and the Hugging Face hub."""
