"""Imports models in the layout of the Hugging Face hub."""
