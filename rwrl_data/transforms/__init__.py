"""Functions from a batch to a batch, row by row."""
