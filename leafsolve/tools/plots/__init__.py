"""`plot`: curves of runs and sweeps."""
