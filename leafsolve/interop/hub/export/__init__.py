"""Exports a language model in the layout that transformers loads."""
