"""`sweep`: trains one run for each combination of settings."""
