"""`training.time_limit`: measures the throughput, plans a fit that ends in time, and stops one that would not."""
