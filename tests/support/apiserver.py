"""A real etcd and kube-apiserver on loopback. There is no scheduler, controller or kubelet."""

import json
import re
import secrets
import shutil
import signal
import subprocess
from functools import cache
from pathlib import Path

import urllib3
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.binaries import require_binary
from tests.support.certificates import CertificateAuthority, write_key
from tests.support.commands import run_command
from tests.support.metrics import sum_samples
from tests.support.processes import Process, reserve_port, wait_until

STRATEGIC_MERGE_PATCH = "application/strategic-merge-patch+json"


@cache
def get_minor_version():
    """Return the minor version of the kube-apiserver under test, such as 36."""
    output = subprocess.check_output([require_binary("kube-apiserver"), "--version"], text=True)
    return int(re.search(r"v1\.(\d+)\.", output)[1])


def get_injection_version():
    """Return the newest API version of MutatingAdmissionPolicy that the kube-apiserver under test can serve."""
    return "v1" if get_minor_version() >= 36 else "v1beta1"


def build_injection_flags(*, enabled):
    """Return the kube-apiserver flags that enable or disable MutatingAdmissionPolicy."""
    if get_injection_version() == "v1beta1":
        beta_flags = [
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        ]
        return beta_flags if enabled else []
    if enabled:
        return []
    return [
        "--disable-admission-plugins=MutatingAdmissionPolicy",
        "--runtime-config=admissionregistration.k8s.io/v1/mutatingadmissionpolicies=false",
        "--runtime-config=admissionregistration.k8s.io/v1/mutatingadmissionpolicybindings=false",
    ]


class ApiServer:
    """A running kube-apiserver and etcd. `flags` are additional flags; `injection` enables mutating policies."""

    def __init__(self, directory, *flags, injection=True):
        directory = Path(directory)
        self.directory = directory
        self.port = reserve_port()
        self.admin_token = secrets.token_hex(16)
        self.url = f"https://127.0.0.1:{self.port}"
        self.authority = CertificateAuthority(directory, "api-ca")
        cert, key = self.authority.issue_certificate("api")
        write_key(directory / "sa.key", rsa.generate_private_key(65537, 2048))  # kubeadm's default
        (directory / "tokens.csv").write_text(f"{self.admin_token},admin,1,system:masters\n")
        self.kubeconfig = self.write_kubeconfig(directory / "kubeconfig")
        self._http = urllib3.PoolManager(ca_certs=str(self.authority.cert), retries=False, timeout=60, maxsize=16)
        self._namespaces = {"default"}
        self.etcd_url = f"http://127.0.0.1:{reserve_port()}"
        etcd_peer_url = f"http://127.0.0.1:{reserve_port()}"
        self._argv = [
            require_binary("kube-apiserver"),
            f"--etcd-servers={self.etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--tls-cert-file={cert}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={directory}/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={directory}/sa.key",
            f"--service-account-signing-key-file={directory}/sa.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/24",
            *build_injection_flags(enabled=injection),
            *flags,
        ]
        self._etcd_argv = [
            require_binary("etcd"),
            f"--data-dir={directory}/etcd",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={etcd_peer_url}",
            "--unsafe-no-fsync",
        ]
        self.etcd = Process(self._etcd_argv, directory / "etcd")
        self.start()
        self.create("/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": "default"}})

    def start(self):
        """Start kube-apiserver, and wait until it is ready."""
        self.process = Process(self._argv, self.directory / "apiserver")
        wait_until(self._is_ready, lambda: f"the API server:\n{self.process.get_output()}", timeout=120, interval=0.2)

    def restart(self, *flags):
        """Restart the API server with additional `flags`, on the same etcd."""
        self.process.kill()
        self._argv += flags
        self.start()

    def close(self):
        """Kill both servers."""
        self.process.kill()
        self.etcd.kill()

    def back_up(self):
        """Copy etcd's data directory."""
        self.etcd.send_signal(signal.SIGSTOP)
        shutil.copytree(self.directory / "etcd", self.directory / "etcd-backup")
        self.etcd.send_signal(signal.SIGCONT)

    def restore(self):
        """Restart both servers on the copy that `back_up` made."""
        self.close()
        shutil.rmtree(self.directory / "etcd")
        shutil.copytree(self.directory / "etcd-backup", self.directory / "etcd")
        self.etcd = Process(self._etcd_argv, self.directory / "etcd")
        self.start()

    def _is_ready(self):
        try:
            return all(self.request("GET", path).status == 200 for path in ("/readyz", "/api/v1/namespaces/default"))
        except urllib3.exceptions.HTTPError:
            return False

    def write_kubeconfig(self, path, url=None, **user):
        """Write a kubeconfig for `url` and `user`, by default this server and its administrator. Return `path`."""
        cluster = {"server": url or self.url, "certificate-authority": str(self.authority.cert)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user or {"token": self.admin_token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path.write_text(json.dumps(config))
        return path

    def request(self, method, path, body=None, *, content_type="application/json"):
        """Send a request as the administrator, and return the response whatever its status."""
        headers = {"Authorization": f"Bearer {self.admin_token}", "Content-Type": content_type}
        return self._http.request(method, self.url + path, body=body and json.dumps(body), headers=headers)

    def call(self, method, path, body=None):
        """Send a request that must succeed, and return the decoded response body."""
        content_type = STRATEGIC_MERGE_PATCH if method == "PATCH" else "application/json"
        response = self.request(method, path, body, content_type=content_type)
        assert response.status < 300, response.data.decode()
        return response.json()

    def create(self, path, body):
        """Create `body` in the collection at `path`, and return the stored object."""
        return self.call("POST", path, body)

    def get_metric(self, name, **labels):
        """Return the sum of the API server's samples that have `name` and `labels`."""
        return int(sum_samples(self.request("GET", "/metrics").data.decode(), name, **labels))

    def run_kubectl(self, *args, **options):
        """Run kubectl as the administrator. `options` go to `run_command`; by default any exit code is accepted."""
        flags = ["--kubeconfig", self.kubeconfig, "--cache-dir", self.directory / "cache"]
        options.setdefault("expected_exit_code", None)
        return run_command(require_binary("kubectl"), *flags, *args, **options)

    def create_namespace(self, name):
        """Create namespace `name` and its default service account if they are missing. Return `name`."""
        if name not in self._namespaces:
            self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
            self.request("POST", f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})
            self._namespaces.add(name)
        return name

    def add_object(self, item):
        """Create a node or a pod with its status, and return the stored object."""
        if item["kind"] == "Node":
            return self.create("/api/v1/nodes", item)
        namespace = self.create_namespace(item["metadata"]["namespace"])
        pod = self.create(f"/api/v1/namespaces/{namespace}/pods", item)
        if not item.get("status"):
            return pod
        return self.patch(pod, {"status": item["status"]}, "/status")

    def patch(self, item, change, subresource=""):
        """Apply the strategic merge patch `change` to the node or pod `item`."""
        return self.call("PATCH", self._get_path(item) + subresource, change)

    def delete(self, item, grace_seconds=0):
        """Delete the node or pod `item`. With `grace_seconds` a pod stays terminating, since there is no kubelet."""
        return self.call("DELETE", f"{self._get_path(item)}?gracePeriodSeconds={grace_seconds}")

    def create_token(self, namespace, account="default", pod=None, *, audience="capacity-agent"):
        """Return a token of service account `account`, bound to `pod` if that is given."""
        spec = {"audiences": [audience] if audience else [], "expirationSeconds": 7200}
        if pod:
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]}
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.create(path, {"spec": spec})["status"]["token"]

    def is_allowed(self, user, verb, resource, *, group="", namespace="", name=""):
        """Return whether RBAC allows the request. The authorizer's cache lags briefly behind a change of roles."""
        resource, _, subresource = resource.partition("/")
        attributes = {"verb": verb, "resource": resource, "group": group, "namespace": namespace, "name": name}
        review = {"spec": {"user": user, "resourceAttributes": attributes | {"subresource": subresource}}}
        return self.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]

    @staticmethod
    def _get_path(item):
        metadata = item["metadata"]
        if "namespace" in metadata:
            return f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        return f"/api/v1/nodes/{metadata['name']}"
