"""Cross-validation, hyperparameter sweeps, run comparison, and the executors that run their jobs."""
