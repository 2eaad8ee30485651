"""`run.watch`. It imports torch, so it is loaded by the first call."""
