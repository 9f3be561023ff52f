"""The CPU target: its passes and kernel templates."""
