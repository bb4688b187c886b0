import gc
import os

# Before TensorFlow loads, here and in subprocesses.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Test models are tiny, so their time goes into compiling and tracing. XLA still optimizes the
# graph, but not the machine code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all of TensorFlow too."""
    gc.freeze()
    gc.set_threshold(50_000)
