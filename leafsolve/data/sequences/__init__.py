"""Converts text and time series to sequences."""
