"""The manifests and scripts of deploy/ and examples/, against a real API server."""
