"""Metrics of predictive distributions, with scikit-learn's definitions and in the original target units."""
