"""Runs a kubeconfig's exec plugin. The `kubernetes` package would continue anonymously if the plugin failed."""

import base64
import os
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import msgspec

from capacity_agent.core.errors import PermissionDeniedError, quote_value
from capacity_agent.kube.client.kubeconfig import Fields

_NON_INTERACTIVE_TIMEOUT_SECONDS = 120
_MAX_STDERR_CHARACTERS = 500
_EXEC_EXTENSION_NAME = "client.authentication.k8s.io/exec"


class _EnvironmentVariable(msgspec.Struct):
    name: str
    value: str = ""


class _ExecConfig(msgspec.Struct, rename="camel"):
    command: str
    api_version: str
    args: list[str] | None = None
    env: list[_EnvironmentVariable] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool = False
    interactive_mode: str | None = None


class Credential(msgspec.Struct, rename="camel"):
    """The `status` of an ExecCredential."""

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None

    @property
    def expired(self) -> bool:
        """Whether `expiration_timestamp` is set and has passed."""
        return self.expiration_timestamp is not None and self.expiration_timestamp.timestamp() <= time.time()

    def as_user(self) -> Fields:
        """Return the credential as the fields of a kubeconfig's user."""
        pems = {"client-certificate-data": self.client_certificate_data, "client-key-data": self.client_key_data}
        encoded_pems = {name: base64.b64encode(pem.encode()) for name, pem in pems.items() if pem}
        return {"token": self.token} | encoded_pems


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str
    status: Credential


def run_plugin(fields: Fields, cluster: Fields) -> Credential:
    """Run the plugin that a user's `exec` `fields` configure. Raises NotAllowedError if it returns no credential."""
    plugin = msgspec.convert(fields, _ExecConfig)
    has_terminal = bool(sys.stdin and sys.stdin.isatty())
    is_interactive = has_terminal and plugin.interactive_mode != "Never"
    if plugin.interactive_mode == "Always" and not is_interactive:
        raise _build_error(plugin, "needs a terminal on standard input")

    spec: Fields = {"interactive": is_interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _build_cluster_info(cluster)
    exec_info = msgspec.json.encode({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec})
    output = _run_command(plugin, exec_info=exec_info.decode(), is_interactive=is_interactive)
    return _parse_credential(plugin, output)


def _run_command(plugin: _ExecConfig, *, exec_info: str, is_interactive: bool) -> bytes:
    """Return the plugin's standard output."""
    environment = os.environ | {variable.name: variable.value for variable in plugin.env or ()}
    environment["KUBERNETES_EXEC_INFO"] = exec_info
    try:
        result = subprocess.run(
            [plugin.command, *(plugin.args or ())],
            env=environment,
            stdin=None if is_interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if sys.stderr and sys.stderr.isatty() else subprocess.PIPE,  # It may print a login URL.
            timeout=None if is_interactive else _NON_INTERACTIVE_TIMEOUT_SECONDS,
        )
    except OSError as error:
        install_hint = _collapse_whitespace(plugin.install_hint or "")
        raise _build_error(plugin, f"cannot be run: {error.strerror}. {install_hint}") from None
    except subprocess.TimeoutExpired:
        raise _build_error(plugin, f"timed out after {_NON_INTERACTIVE_TIMEOUT_SECONDS} s") from None
    if result.returncode:
        stderr = (result.stderr or b"see its output above").decode(errors="replace")
        reason = _collapse_whitespace(stderr)[-_MAX_STDERR_CHARACTERS:]
        raise _build_error(plugin, f"exited with {result.returncode}: {reason or 'no reason given'}")
    return result.stdout


def _parse_credential(plugin: _ExecConfig, output: bytes) -> Credential:
    try:
        response = msgspec.json.decode(output, type=_ExecCredential)
    except ValueError, RecursionError:
        raise _build_error(plugin, "printed no ExecCredential") from None
    if response.api_version != plugin.api_version:
        cause = f"returned apiVersion {quote_value(response.api_version)}, expected {quote_value(plugin.api_version)}"
        raise _build_error(plugin, cause)
    credential = response.status
    has_key_pair = credential.client_certificate_data and credential.client_key_data
    if not credential.token and not has_key_pair:
        raise _build_error(plugin, "returned neither a token nor a certificate with its key")
    return credential


def _build_cluster_info(cluster: Fields) -> Fields:
    """Return `spec.cluster` of the ExecCredential that the plugin receives."""
    info = {name: value for name, value in cluster.items() if name not in ("extensions", "certificate-authority")}
    if ca_path := cluster.get("certificate-authority"):
        info.setdefault("certificate-authority-data", Path(ca_path).read_bytes())  # msgspec encodes bytes as base64.
    extensions = cluster.get("extensions", ())
    exec_configs = (entry["extension"] for entry in extensions if entry["name"] == _EXEC_EXTENSION_NAME)
    info["config"] = next(exec_configs, None)
    return info


def _build_error(plugin: _ExecConfig, cause: str) -> PermissionDeniedError:
    return PermissionDeniedError(f"the kubeconfig's credential plugin {quote_value(plugin.command, 200)} {cause}")


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
