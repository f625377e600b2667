"""The lower bound for a sidecar: gRPC, one empty call, a status file for the probe, and then the OTLP exporter."""

import sys
import threading

import grpc

address, ca_file, status_file = sys.argv[1:]
with open(ca_file, "rb") as file:
    channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(file.read()))
channel.unary_unary("/capacity.v1.RegistryService/Register")(b"", timeout=30)
with open(status_file, "w") as file:
    file.write("ready")
print("registered", flush=True)


def start_tracing():
    """Export one span, and return the provider."""
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    provider.get_tracer("minimal").start_span("register").end()
    return provider


tracer_provider = start_tracing()
threading.Event().wait()
