"""Imports PyTorch modules, and loads trained weights back into them."""
