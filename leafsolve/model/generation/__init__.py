"""Text generation: from a prompt to tokens, logits, sampled tokens and text."""
