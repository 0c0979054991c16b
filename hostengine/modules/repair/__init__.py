"""Takes a sick node out of its scheduler, repairs it, tests it and returns it."""
