# Written by scripts/generate_packaging.py from the package's version. Do not edit.
apiVersion: v2
name: capacity-agent
description: Gives each Kubernetes worker its true capacity, never the whole node.
version: 0.3.0
appVersion: 0.3.0
