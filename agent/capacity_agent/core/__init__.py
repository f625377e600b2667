"""Pure functions on frozen values: no I/O, no clock, and nothing from the other packages."""
