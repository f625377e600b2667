"""Substitutes for the add-ons that a minimal cluster lacks: DNS and a storage class."""

import secrets
import socket
import socketserver
import struct
import threading
from contextlib import contextmanager

from tests.e2e.kubectl import Kubectl

_REGISTRY_NAME = b"\x08registry\x0ecapacity-agent\x03svc\x07cluster\x05local\x00"
_HEADER_BYTES = 12
_TYPE_A = 1
_NOERROR_FLAGS = 0x8580
_NXDOMAIN_FLAGS = 0x8583


class _DnsHandler(socketserver.BaseRequestHandler):
    """Resolves the registry's headless Service from its EndpointSlices, as cluster DNS does."""

    def handle(self):
        query, connection = self.request
        name_end = query.index(b"\0", _HEADER_BYTES) + 1
        is_registry = query[_HEADER_BYTES:name_end].lower() == _REGISTRY_NAME
        query_type = int.from_bytes(query[name_end : name_end + 2])
        records = _build_registry_records() if is_registry and query_type == _TYPE_A else []
        flags = _NOERROR_FLAGS if is_registry else _NXDOMAIN_FLAGS
        header = query[:2] + struct.pack("!5H", flags, 1, len(records), 0, 0)
        question = query[_HEADER_BYTES : name_end + 4]
        connection.sendto(header + question + b"".join(records), self.client_address)


def _build_registry_records():
    return [
        struct.pack("!HHHIH", 0xC00C, _TYPE_A, 1, 5, 4) + socket.inet_aton(endpoint["addresses"][0])
        for endpoint_slice in Kubectl("capacity-agent").get("endpointslices")
        for endpoint in endpoint_slice["endpoints"] or []
        if endpoint["conditions"]["ready"]
    ]


@contextmanager
def serve_dns(address):
    """Serve DNS at `address` of this machine, and yield the pod spec fields that use it."""
    with socketserver.ThreadingUDPServer((address, 53), _DnsHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = {"nameservers": [address], "searches": ["cluster.local"], "options": [{"name": "ndots", "value": "5"}]}
        try:
            yield {"dnsPolicy": "None", "dnsConfig": config}
        finally:
            server.shutdown()


@contextmanager
def provision_volume(node_name, image):
    """Create a local PersistentVolume for the registry's PersistentVolumeClaim, and delete it after the block."""
    kubectl = Kubectl()
    name = f"capacity-agent-e2e-{secrets.token_hex(4)}"
    directory = f"/tmp/{name}"
    mounts = [{"name": "data", "mountPath": "/data"}]
    pod_spec = {
        "nodeName": node_name,
        "restartPolicy": "Never",
        "containers": [{"name": "mkdir", "image": image, "command": ["true"], "volumeMounts": mounts}],
        "volumes": [{"name": "data", "hostPath": {"path": directory, "type": "DirectoryOrCreate"}}],
    }
    selector_term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node_name]}]}
    volume_spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "claimRef": {"namespace": "capacity-agent", "name": "registry"},
        "local": {"path": directory},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [selector_term]}},
    }
    kubectl.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": pod_spec},
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": volume_spec},
    )
    try:
        yield
    finally:
        kubectl.run("delete", f"pod/{name}", f"persistentvolume/{name}", "--wait=false")
