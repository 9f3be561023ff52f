"""Examines a source for `init`: its probable task, its sizes, and the `data` options that can be inferred."""
