"""A trained net with its preprocessing and task, and its predictions."""
