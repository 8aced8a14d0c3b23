"""The automatic defaults for settings that a config omits."""
