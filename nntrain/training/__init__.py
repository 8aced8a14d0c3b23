"""The training loop, its training methods, weight decay and early stopping."""
