"""Datasets for training and inference: loading, splits, disk-backed storage and the built-in datasets."""
