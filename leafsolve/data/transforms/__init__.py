"""Serializable transforms from raw samples to a net's inputs and targets."""
