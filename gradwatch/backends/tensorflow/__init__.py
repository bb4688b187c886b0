"""Runs the chain and measures gradients inside TensorFlow's compiled step. Read `hook` first.

`attaching` and `watcher` hold the public calls, and `backend` is what the host sees. A call of the
optimizer goes through `intercepting` to `step/`, which uses the other folders.
"""
