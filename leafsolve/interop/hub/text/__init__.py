"""Text encoders, their tokenizers, and the modules of sentence-transformers."""
