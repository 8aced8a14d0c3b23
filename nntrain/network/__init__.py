"""The network, and the forward and backward passes that run it on the engine."""
