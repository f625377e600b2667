"""Input that expands far beyond its size exits 65 within a small address space."""

import gzip
import io
import json
import random
import tarfile
import zipfile

import pytest

from tests.support.builders import build_node, build_pod
from tests.support.commands import run_command
from tests.support.processes import COMMAND, build_clean_environment

MEBIBYTE = 1 << 20
ADDRESS_SPACE_BYTES = 400 * MEBIBYTE
EXPANDED_MEBIBYTES = 450
RATIO_ERROR = "expands to more than 500 times its size"
ALIAS_ERROR = "has an alias that expands too far"


def run_audit(*flags):
    argv = ["sh", "-c", f'ulimit -v {ADDRESS_SPACE_BYTES >> 10} && exec "$@"', "sh", COMMAND, "audit", *flags]
    return run_command(*argv, expected_exit_code=None, env=build_clean_environment())


def audit_bytes(tmp_path, content):
    path = tmp_path / "dump"
    path.write_bytes(content)
    return run_audit("--cluster", path)


def build_gzip(*, mebibytes=EXPANDED_MEBIBYTES, pattern=b" ", random_byte_count=400_000):
    """Return gzip data. The random prefix raises the permitted expansion to 200 MB."""
    prefix = gzip.compress(random.Random(0).randbytes(random_byte_count))
    return prefix + gzip.compress(pattern * (MEBIBYTE // len(pattern))) * mebibytes


def build_tar_header(name, size, member_type=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size = size
    member.type = member_type
    return member.tobuf()


def build_tar(name, content):
    return build_tar_header(name, len(content)) + content + bytes(-len(content) % 512 + 1024)


def build_tar_gzip(member_type):
    return gzip.compress(build_tar_header("pods.json", 2 * EXPANDED_MEBIBYTES * MEBIBYTE, member_type)) + build_gzip()


def build_zip(name, chunks):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive, archive.open(name, "w") as member:
        member.writelines(chunks)
    return buffer.getvalue()


def build_aliases(anchored, alias_count):
    return f"a: &a {anchored}\nkind: List\nitems: [{', '.join(['*a'] * alias_count)}]\n".encode()


COMPRESSED_INPUTS = {
    "gzip": (build_gzip, RATIO_ERROR),
    "gzip of empty objects": (lambda: build_gzip(mebibytes=200, pattern=b"{}", random_byte_count=0), RATIO_ERROR),
    "gzip within the ratio": (lambda: build_gzip(random_byte_count=MEBIBYTE), "more than fits in memory"),
    "tar.gz": (lambda: build_tar_gzip(tarfile.REGTYPE), RATIO_ERROR),
    "tar.gz with a pax header": (lambda: build_tar_gzip(tarfile.XHDTYPE), "tar header larger than 1 MiB"),
    "tar.gz with a long name": (lambda: build_tar_gzip(tarfile.GNUTYPE_LONGNAME), "tar header larger than 1 MiB"),
    "zip": (lambda: build_zip("pods.json", [b" " * MEBIBYTE] * 32), RATIO_ERROR),
    "gzip in tar": (lambda: build_tar("pods.json.gz", build_gzip()), RATIO_ERROR),
    "gzip in tar.gz": (lambda: gzip.compress(build_tar("pods.json.gz", build_gzip())), RATIO_ERROR),
    "gzip in zip": (lambda: build_zip("pods.json.gz", [build_gzip()]), RATIO_ERROR),
}


@pytest.mark.parametrize("name", COMPRESSED_INPUTS)
def test_compression_bomb_rejected(tmp_path, name):
    build_content, expected_error = COMPRESSED_INPUTS[name]
    result = audit_bytes(tmp_path, build_content())
    assert expected_error in result.stderr
    assert result.returncode == 65


def test_compression_bomb_in_directory_rejected(tmp_path):
    (tmp_path / "pods.json.gz").write_bytes(build_gzip())
    result = run_audit("--cluster", tmp_path)
    assert RATIO_ERROR in result.stderr
    assert result.returncode == 65


@pytest.mark.parametrize(
    "anchored",
    ["x" * 100_000, f"[{'x' * 100_000}]", f"{{{'x' * 1000}: {'x' * 100_000}}}", '"' + r"\0" * 2000 + '"'],
    ids=["scalar", "sequence", "mapping", "escapes"],
)
def test_alias_bomb_rejected(tmp_path, anchored):
    result = audit_bytes(tmp_path, build_aliases(anchored, 20_000))
    assert ALIAS_ERROR in result.stderr
    assert result.returncode == 65


def test_alias_limit_spans_files(tmp_path):
    for index in range(20):
        content = b"kind: PodList\nitems: []\nunused: [&a %b%b]" % (b"x" * 100_000, b", *a" * 100)
        (tmp_path / f"{index}.yaml").write_bytes(content)
    result = run_audit("--cluster", tmp_path)
    assert ALIAS_ERROR in result.stderr
    assert result.returncode == 65


@pytest.mark.parametrize(
    "content",
    [
        f"a: &a {'x' * 100_000}\nusers: [{{name: u, user: {{tokenFile: [{'*a, ' * 20_000}]}}}}]",
        "m0: &m0 {a: b}\n"
        + "".join(f"m{depth + 1}: &m{depth + 1} {{<<: [*m{depth}, *m{depth}]}}\n" for depth in range(60)),
    ],
    ids=["scalar", "merge keys"],
)
def test_alias_bomb_in_kubeconfig_rejected(tmp_path, content):
    (tmp_path / "config").write_text(content)
    result = run_audit("--kubeconfig", tmp_path / "config")
    assert ALIAS_ERROR in result.stderr
    assert result.returncode == 65


def test_large_compressed_dump_loads(tmp_path):
    pods = [build_pod(f"pod-{index}", worker=index == 0) | {"unused": f"{index:020}" * 200} for index in range(10_000)]
    result = audit_bytes(tmp_path, gzip.compress(json.dumps([build_node(), *pods]).encode()))
    assert result.stdout.startswith("1 worker claims")
