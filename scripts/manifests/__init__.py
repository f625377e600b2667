"""Builds the manifests that `generate_manifests.py` writes from deploy/source."""
