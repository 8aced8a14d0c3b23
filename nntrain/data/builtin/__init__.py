"""The built-in datasets of `nntrain data`."""
