"""The registry: the gRPC server, identity and storage."""
