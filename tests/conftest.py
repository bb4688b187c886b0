import os

# Before TensorFlow loads, here and in subprocesses.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
