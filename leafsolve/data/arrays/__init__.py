"""Readers of arrays: NumPy files, Caffe databases, the named datasets and indexable Python objects."""
