"""The gRPC API: generated stubs, and conversion to and from the types of `core`."""

KEEPALIVE_SECONDS = 45  # Keepalive pings are most of an idle registry's load.
