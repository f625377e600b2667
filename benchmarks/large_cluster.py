"""A real API server with thousands of full-size pod objects, in the proportions of the incident's cluster."""

import base64
import itertools
import json
import random
import time
import uuid

import urllib3
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

from tests.support.apiserver import ApiServer
from tests.support.builders import NODE_CPU, NODE_MEMORY_KIBIBYTES, WORKER_LABELS
from tests.support.processes import REPO, wait_until

NAMESPACE = "fleet"
_NODES_PER_WORKER = 823 / 2320
_POOL_COUNT = 40
_DAEMONS_PER_NODE = 2
_RECORDED_OBJECTS = json.loads((REPO / "tests/testdata/pods/no-limits.json").read_text())["cluster"]["items"]
_NODE_JSON = json.dumps(next(item for item in _RECORDED_OBJECTS if item["kind"] == "Node"))
_WORKER_JSON = json.dumps(next(item for item in _RECORDED_OBJECTS if item["kind"] == "Pod"))
# The recorded pod has the sidecar, which would make a daemon a worker.
_DAEMON_JSON = _WORKER_JSON.replace('"name": "capacity-agent"', '"name": "helper"')


class EtcdCluster:
    """An API server, `api`, whose objects are written directly to its etcd. It starts with no node or pod."""

    def __init__(self, directory, seed):
        self.api = ApiServer(directory)
        self._random = random.Random(seed)
        self._signing_key = serialization.load_pem_private_key((directory / "sa.key").read_bytes(), None)
        self._key_id = self.api.call("GET", "/openid/v1/jwks")["keys"][0]["kid"]
        self.api.create_namespace(NAMESPACE)
        self._service_account = self.api.call("GET", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/default")

    def close(self):
        """Stop the API server."""
        self.api.close()

    def build_pod(self, name, node_name, pool_index=None):
        """Return a worker of pool `pool_index`, or a daemon for None. Each pool has a different CPU request."""
        if pool_index is None:
            pod = json.loads(_DAEMON_JSON)
            labels = {"app": "daemon"}
        else:
            pod = json.loads(_WORKER_JSON)
            labels = WORKER_LABELS | {"ate.dev/worker-pool": f"pool-{pool_index}"}
        pod["metadata"] |= {"name": name, "namespace": NAMESPACE, "uid": self._generate_uid(), "labels": labels}
        pod["metadata"]["resourceVersion"] = ""
        pod["spec"]["nodeName"] = node_name
        resources = {"requests": {"cpu": f"{50 + (pool_index or 0)}m", "memory": "128Mi"}}
        pod["spec"]["containers"][0]["resources"] = resources
        container_id = f"containerd://{self._random.getrandbits(256):064x}"
        pod["status"]["containerStatuses"][0] |= {"resources": resources, "containerID": container_id}
        return pod

    def write_to_etcd(self, items):
        """Store nodes, pods and Deployments in etcd, because creating them through the API would take minutes."""
        for batch in itertools.batched(items, 100, strict=False):
            transaction = {"success": [_build_put_request(item) for item in batch]}
            response = urllib3.request("POST", f"{self.api.etcd_url}/v3/kv/txn", json=transaction, timeout=60)
            assert response.status == 200, response.data

    def wait_for_cache(self, pod):
        """Wait until the API server's cache has `pod`, and therefore every pod that was written before it."""
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{pod['metadata']['name']}?resourceVersion=0"
        wait_until(lambda: self.api.request("GET", path).status == 200, "the API server's cache", timeout=300)

    def create_token(self, pod):
        """Return the token that a kubelet would get for `pod`, signed with the API server's key."""
        now = int(time.time())
        header = {"alg": "RS256", "kid": self._key_id}
        claims = {
            "iss": "https://kubernetes.default.svc",
            "aud": ["capacity-agent"],
            "iat": now,
            "nbf": now,
            "exp": now + 7200,
            "sub": f"system:serviceaccount:{NAMESPACE}:default",
            "kubernetes.io": {
                "namespace": NAMESPACE,
                "pod": _build_reference(pod),
                "serviceaccount": _build_reference(self._service_account),
            },
        }
        payload = b".".join(_encode_segment(json.dumps(part).encode()) for part in (header, claims))
        signature = self._signing_key.sign(payload, padding.PKCS1v15(), hashes.SHA256())
        return (payload + b"." + _encode_segment(signature)).decode()

    def _generate_uid(self):
        return str(uuid.UUID(int=self._random.getrandbits(128)))

    def build_node(self, name):
        """Return a Node like those of the incident's cluster."""
        node = json.loads(_NODE_JSON)
        node["metadata"] |= {"name": name, "uid": self._generate_uid(), "resourceVersion": ""}
        memory = NODE_MEMORY_KIBIBYTES - self._random.randrange(64)
        node["status"]["allocatable"] |= {"cpu": f"{NODE_CPU}m", "memory": f"{memory}Ki"}
        return node


class LargeCluster(EtcdCluster):
    """A cluster with `nodes`, `workers` and `daemons`."""

    def __init__(self, directory, worker_count, seed):
        super().__init__(directory, seed)
        node_names = [f"node-{index}" for index in range(round(worker_count * _NODES_PER_WORKER))]
        self.nodes = [self.build_node(name) for name in node_names]
        assignments = node_names + self._random.choices(node_names, k=worker_count - len(node_names))
        self.workers = [
            self.build_pod(f"worker-{index}", node_name, self._random.randrange(_POOL_COUNT))
            for index, node_name in enumerate(assignments)
        ]
        self.daemons = [
            self.build_pod(f"daemon-{index}-{node_name}", node_name)
            for node_name in node_names
            for index in range(_DAEMONS_PER_NODE)
        ]
        self.write_to_etcd(self.nodes + self.workers + self.daemons)
        self.wait_for_cache(self.daemons[-1])


def _build_put_request(item):
    prefix = "minions" if item["kind"] == "Node" else f"{item['kind'].lower()}s/{NAMESPACE}"
    fields = {"key": f"/registry/{prefix}/{item['metadata']['name']}", "value": json.dumps(item)}
    return {"requestPut": {name: base64.b64encode(text.encode()).decode() for name, text in fields.items()}}


def _build_reference(item):
    return {"name": item["metadata"]["name"], "uid": item["metadata"]["uid"]}


def _encode_segment(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")
