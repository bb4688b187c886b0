import gc
import os
import runpy
import sys
from pathlib import Path

# uv installs no bytecode, and containers often forbid writing it. Each subprocess would then spend
# three quarters of its start on compiling its libraries again. So it goes to a folder of its own.
if sys.dont_write_bytecode:
    sys.pycache_prefix = str(Path(__file__).parents[1] / ".pytest_cache" / "bytecode")
    sys.dont_write_bytecode = False
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Before TensorFlow loads, here and in subprocesses.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Test models are tiny, so their time goes into compiling and tracing. XLA still optimizes the
# graph, but not the machine code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# The workers fill the cores, and the idle threads of OpenMP and OpenBLAS spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Here and, through its name, in each subprocess.
STARTUP = Path(__file__).parent / "startup"
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(STARTUP)]))

# With the quick files last, no worker is left to finish a slow one alone.
QUICK = ("causes/", "chain/", "charts/", "events/", "recording/", "runs/", "checks/")
SLOWEST = ("test_suite.py", "test_replicas.py", "test_examples.py", "test_real_logs.py")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would go by the number of tests in a file


def pytest_collection_modifyitems(items):
    def place(item):
        is_quick = item.nodeid.removeprefix("tests/").startswith(QUICK)
        return 0 if item.path.name in SLOWEST else 1 + is_quick

    items.sort(key=place)


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all of TensorFlow too."""
    gc.freeze()
