"""Python runs this at the start of each process that a test starts.

Importing a framework makes much that lasts, and little garbage. To look for garbage among it,
then and again on exit, would take a quarter of a short process's time.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
