"""Derives a graph for any batch size and sequence length from traces at several sizes."""
