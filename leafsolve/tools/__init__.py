"""What commands other than `train` do: `init`, `check`, `time`, `plot` and `doctor`."""
