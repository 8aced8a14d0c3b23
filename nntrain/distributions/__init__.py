"""Predictive distributions, which `predict` and `eval` construct from a network's logits."""
