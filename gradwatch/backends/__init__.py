"""The only code that imports a framework: it measures on the device, and hands rows to `recording`.

`tensorflow`, `torch` and `jax` each hook an optimizer, and `keras` adds its callback on top.
Read `gradwatch.recording.backend` first, for what a backend must give.
"""
