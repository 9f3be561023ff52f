"""Files that leafsolve saves: models, checkpoints, logs and sweep plans, and their migrations."""
