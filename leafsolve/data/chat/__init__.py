"""Conversations: reading them, rendering them with a chat template, and labelling the replies."""
