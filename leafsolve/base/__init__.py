"""Shared utilities: errors, atomic file writing, tensor files, datasets, caching, the terminal and MPI ranks."""
