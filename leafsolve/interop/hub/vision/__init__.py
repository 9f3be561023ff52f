"""Image models and their image processors."""
