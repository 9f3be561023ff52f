"""`leafsolve init`: writes a config that trains on the user's data without edits."""
