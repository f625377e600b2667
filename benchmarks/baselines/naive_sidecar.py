"""A naive sidecar, which imports every library at its start and queries the API server directly."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
from grpc_health.v1 import health, health_pb2_grpc
from kubernetes import client, config
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

address, ca_file, health_address, kubeconfig, node_name = sys.argv[1:]
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
server = grpc.server(ThreadPoolExecutor(2))
health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
server.add_insecure_port(health_address)
server.start()
with provider.get_tracer("naive").start_as_current_span("register"), open(ca_file, "rb") as file:
    config.load_kube_config(kubeconfig)
    api = client.CoreV1Api()
    allocatable = api.read_node(node_name).status.allocatable
    pods = api.list_pod_for_all_namespaces(field_selector=f"spec.nodeName={node_name}").items
    request = f"{allocatable} {len(pods)} {psutil.virtual_memory().total}"
    channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(file.read()))
    channel.unary_unary("/capacity.v1.RegistryService/Register")(request.encode(), timeout=30)
print("registered", flush=True)
threading.Event().wait()
