"""Data drift: summaries of the training inputs, and the comparison of new rows with them."""
