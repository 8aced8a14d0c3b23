"""Run directories: training a model and saving it as a run, and resuming and loading runs."""
