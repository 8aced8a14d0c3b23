"""Estimates of predictive uncertainty: residual noise, ensemble error, and the Laplace approximation."""
