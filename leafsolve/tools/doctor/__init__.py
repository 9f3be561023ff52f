"""Tests a device against the float64 reference, and prints how to fix common faults."""
