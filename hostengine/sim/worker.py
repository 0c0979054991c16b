"""The real diagnostic worker on simulated CuPy. The argument is the simulated machine's root."""

import sys
from pathlib import Path

from hostengine.sim.cuda.cupy import install
from hostengine.sim.machine import Machine
from hostengine.worker.process import serve

if __name__ == "__main__":
    install(Machine(Path(sys.argv[1])))
    serve()
