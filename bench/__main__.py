"""Every benchmark that needs no GPU: `python -m bench [--quick]`."""

import argparse
import subprocess
import sys

MODULES = ("recording", "torch_recording", "jax_recording", "checking", "reading", "viewing")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="the main rows, in five to seven minutes")
flags = ["--quick"] * parser.parse_args().quick
failed = False
# A process for each, so that no framework's threads or memory weigh on another's figures.
for module in MODULES:
    print(f"\n## {module}\n", flush=True)
    failed |= subprocess.run([sys.executable, "-m", f"bench.{module}", *flags]).returncode != 0
sys.exit(failed)
