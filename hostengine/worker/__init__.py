"""The process that puts a diagnostic's load on one GPU. It is the only one that loads CUDA.

Importing this package loads neither CuPy nor NumPy, so the engine reads the tests' names and parameters from it.
"""

from importlib import import_module
from pkgutil import iter_modules

from hostengine.worker import loads
from hostengine.worker.catalogue import TESTS, Test

__all__ = ["TESTS", "Test"]

for _module in iter_modules(loads.__path__):
    import_module(f"{loads.__name__}.{_module.name}")
