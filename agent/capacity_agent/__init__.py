"""Gives each Kubernetes worker its true capacity, never the whole node."""

__version__ = "0.3.0"
