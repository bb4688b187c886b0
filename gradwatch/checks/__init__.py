"""A `Run` in, findings out."""
