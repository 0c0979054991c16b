"""The process that puts a diagnostic's load on one GPU. It is the only one that loads CUDA.

Importing this package loads neither CuPy nor NumPy, so the engine reads the tests' names and parameters from it.
"""

from hostengine.worker import collective, links, memory, products  # noqa: F401  (Each adds its tests.)
from hostengine.worker.catalogue import TESTS, Test

__all__ = ["TESTS", "Test"]
