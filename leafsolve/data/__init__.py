"""Data: sources, preprocessing, and the order of batches."""
