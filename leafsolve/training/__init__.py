"""Training from a config: the job, the loop, checkpoints and the best model."""
