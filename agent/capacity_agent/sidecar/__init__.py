"""The sidecar: the loop, the gate, the exported files and the registry's client."""
