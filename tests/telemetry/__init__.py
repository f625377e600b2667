"""Traces, metrics, Events, the log, and the rules and dashboard in deploy/monitoring."""
