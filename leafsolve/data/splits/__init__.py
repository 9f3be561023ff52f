"""Splits samples into a training set and a validation set that share no inputs, groups or future."""
