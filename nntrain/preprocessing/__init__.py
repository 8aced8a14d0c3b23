"""Conversion of parsed tables to network inputs: column types, type inference, scaling and encoding."""
