"""The tests. Each is a function under `@offered`, in any file here, whose docstring goes into the reference."""
