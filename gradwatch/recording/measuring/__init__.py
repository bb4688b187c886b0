"""What the backends share in measuring, in NumPy."""
