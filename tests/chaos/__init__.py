"""Does random harm to the real processes on the simulator, under load: `python -m tests.chaos`."""
