"""Bookings of worker capacity. Only `cli` imports this package, and passes it to the registry as a plugin."""
