"""Pretrained image backbones: their architectures as config layers, and the loading of their weights."""
