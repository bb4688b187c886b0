"""Reasons from a probe to the mistake behind it. Read `set_up` first.

The recorder and the checks both use it, so it reads no run. `Finding` is here for the same reason.
"""
