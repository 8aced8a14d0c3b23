"""Training and prediction in memory: `fit_model` and `Model`."""
