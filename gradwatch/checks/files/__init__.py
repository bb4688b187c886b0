"""Faults in the record itself, and not in training."""
