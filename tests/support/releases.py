"""Earlier releases of the product, taken from this repository's history."""

import io
import subprocess
import sys
import tarfile
import tempfile
from functools import cache

from tests.support.binaries import skip_or_fail
from tests.support.processes import REPO, build_clean_environment

COMMITS = {"0.2.0": "7d5e140d8a735b6ab1f5f53a800c763093fc0401"}


@cache
def _extract_release(version):
    archive = subprocess.run(["git", "-C", REPO, "archive", COMMITS[version]], capture_output=True)
    if archive.returncode:
        skip_or_fail(f"needs the commit of {version}: run `git fetch --unshallow`")
    directory = tempfile.TemporaryDirectory(prefix="capacity-agent-release-")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory.name, filter="data")
    return directory


def get_release_directory(version="0.2.0"):
    """Return the directory with the files of release `version`. It is removed when the tests end."""
    return _extract_release(version).name


@cache
def build_release_environment(version="0.2.0"):
    """Return the `env` with which a sidecar, a registry or a command runs the code of release `version`."""
    env = {"PYTHONPATH": f"{get_release_directory(version)}/agent"}
    probe = [sys.executable, "-c", "import capacity_agent as package; print(package.__version__, package.__file__)"]
    loaded = subprocess.check_output(probe, env=build_clean_environment(**env), text=True)
    assert loaded.startswith(f"{version} {get_release_directory(version)}"), loaded
    return env
