"""Workloads under a real API server, scheduler and controllers, with a simulated kubelet.

To write a scenario, read conftest.py for the fixtures and scenario_environment.py for their API.
"""
