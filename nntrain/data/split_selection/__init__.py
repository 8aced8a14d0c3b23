"""Detects dependence between the rows of a table, which a random split would leak into the held-out metrics."""
