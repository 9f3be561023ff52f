"""The GPU target: its passes and kernel templates."""
