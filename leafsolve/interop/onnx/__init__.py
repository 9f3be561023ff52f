"""ONNX export. The importer is in `reading`."""
