"""Why a GPU cannot be used, from files alone. Nothing here opens a device or loads the driver's library."""
