"""Layers connected into a graph, its passes on a device, and the gradient check."""
