"""Analyses of a trained model."""
