"""The real driver process on the simulated library. The first argument is the simulated machine's root."""

import sys
from pathlib import Path

import pynvml

from hostengine.driver.process import serve
from hostengine.sim.nvml.library import Library

if __name__ == "__main__":
    pynvml.nvmlLib = Library(Path(sys.argv[1]))
    serve(sys.argv[2:])
