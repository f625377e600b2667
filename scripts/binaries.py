"""Finds the programs that scripts and tests need, and fetches missing ones from conda-forge or Debian into a cache."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "capacity-agent" / "tools"
CONDA_PACKAGES = {
    "buf": "buf",
    "etcd": "etcd",
    "grpcurl": "grpcurl",
    "helm": "kubernetes-helm",
    "initdb": "postgresql",
    "java": "openjdk=21",
    "jq": "jq",
    "kube-apiserver": "kubernetes-server=1.34",
    "kube-controller-manager": "kubernetes-server=1.34",
    "kube-scheduler": "kubernetes-server=1.34",
    "kubectl": "kubernetes-client=1.34",
    "node": "nodejs=26",
    "postgres": "postgresql",
    "prometheus": "prometheus",
}
# conda-forge's Prometheus has no promtool, and Debian's has no Kubernetes service discovery.
DEBIAN_PACKAGES = {"promtool": "prometheus"}


class BinaryNotFoundError(Exception):
    """A program is not installed and cannot be fetched."""


def find_binary(name):
    """Return the path of program `name`: from $KUBEBUILDER_ASSETS, else from its package, else from $PATH."""
    if asset_path := _find_asset(name):
        return asset_path
    if name in DEBIAN_PACKAGES:
        package = DEBIAN_PACKAGES[name]
        prefix = CACHE_DIRECTORY / f"debian-{package}"
        client = "apt-get"
        fetch = _fetch_debian_package
    else:
        package = CONDA_PACKAGES[name]
        prefix = CACHE_DIRECTORY / package.replace("=", "-")
        client = "micromamba"
        fetch = _fetch_conda_package
    marker = prefix / ".complete"
    advice = f"install it, or {client}, which fetches {package}"
    if not marker.exists() and shutil.which(client):
        try:
            _fetch_with_lock(fetch, package, marker)
        except subprocess.CalledProcessError as error:
            advice = f"install it, since {client} could not fetch {package}: {error.stderr[-1000:]}"
    if marker.exists():
        return str(prefix / "bin" / name)
    if installed_path := shutil.which(name):
        return installed_path
    raise BinaryNotFoundError(f"needs {name}: {advice}")


def _find_asset(name):
    """Return the path of `name` in $KUBEBUILDER_ASSETS, or None. A wrong directory must not select another version."""
    directory = os.environ.get("KUBEBUILDER_ASSETS")
    if not directory:
        return None
    if not Path(directory).is_dir():
        raise NotADirectoryError(f"KUBEBUILDER_ASSETS is not a directory: {directory}")
    path = Path(directory, name).absolute()
    return str(path) if path.exists() else None


def _fetch_with_lock(fetch, package, marker):
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with open(CACHE_DIRECTORY / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if marker.exists():
            return
        shutil.rmtree(marker.parent, ignore_errors=True)
        fetch(package, marker.parent)
        marker.touch()


def _run_command(*argv, cwd=None):
    subprocess.run(argv, cwd=cwd, check=True, capture_output=True, text=True)


def _fetch_conda_package(package, prefix):
    _run_command("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", package)


def _fetch_debian_package(package, prefix):
    """Unpack the binaries of `package` into `prefix`. Installing the package would start its service."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            _run_command("apt-get", "download", package, cwd=directory)
        except subprocess.CalledProcessError:
            # The system's package lists are missing or stale. Lists in a temporary directory need no root.
            (Path(directory) / "lists/partial").mkdir(parents=True)
            apt = ["apt-get", "-o", f"Dir::State::Lists={directory}/lists", "-o", f"Dir::Cache={directory}"]
            _run_command(*apt, "update")
            _run_command(*apt, "download", package, cwd=directory)
        archive = next(Path(directory).glob("*.deb"))
        _run_command("dpkg-deb", "-x", archive, f"{directory}/root")
        shutil.move(f"{directory}/root/usr/bin", prefix / "bin")
