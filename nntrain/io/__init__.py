"""File input and output.

`sources` is the entry point for reading: it converts CSV, spreadsheet, Parquet, HDF5, NumPy, IDX and image files, and
Python objects, to `Table` objects. Column types are inferred later, by `nntrain.preprocessing`.
`table_writer` writes CSV and JSON Lines, `archive` stores models and checkpoints, and `atomic_write` replaces files.
"""
