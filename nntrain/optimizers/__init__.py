"""Optimizers and learning-rate schedules. They operate on a flat weight vector and are independent of the layers."""
