"""Output heads. A head encapsulates all logic that depends on the target likelihood; see `base.Head`."""
