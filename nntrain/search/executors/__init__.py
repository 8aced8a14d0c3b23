"""Job executors: a thread, local processes, and Dask."""
