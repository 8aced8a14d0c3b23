"""The config: YAML loading, the pydantic specs, the automatic defaults, and the objects that they build."""
