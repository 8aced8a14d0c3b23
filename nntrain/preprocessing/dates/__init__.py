"""The parsing and encoding of whole date columns, on which `DateColumn` is built."""
