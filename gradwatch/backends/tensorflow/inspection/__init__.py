"""Probes and replay. Read `wrapping` first, and then `inspector`.

Both evaluate a trace of the training step op by op, on copies of whatever it writes. So they
change no weight, statistic or seed.
"""
