"""`compare`: ranks runs by a metric."""
