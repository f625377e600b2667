"""Reading the downward API volume."""

import threading

import pytest

from capacity_agent.core.errors import InputError
from capacity_agent.system.downward_api import read_podinfo
from tests.support.builders import build_pod, build_podinfo_files, mount_podinfo, write_files


@pytest.mark.parametrize(
    "text", [None, "", "0", "-5", "7.5", "7510m", "\u0667", "9" * 5000, "\x00"], ids=lambda text: repr(text)[:9]
)
def test_invalid_file_error_names_path_and_fix(tmp_path, text):
    files = build_podinfo_files(build_pod("w"), cpu=text)
    write_files(tmp_path, {name: value for name, value in files.items() if value is not None})
    with pytest.raises(InputError, match=r"/etc/podinfo/cpu_limit_milli.*downwardAPI volume"):
        read_podinfo(str(tmp_path))


def test_byte_order_mark_and_whitespace_ignored(tmp_path):
    write_files(tmp_path, build_podinfo_files(build_pod("w"), cpu="\ufeff7510\r\n", memory=" 1024\n"))
    assert read_podinfo(str(tmp_path)).limits == (7510, 1024)


def test_symlink_swap_never_mixes_versions(tmp_path):
    publishing_finished = threading.Event()

    def publish_versions():
        for version in range(2, 200):
            mount_podinfo(tmp_path, build_podinfo_files(build_pod("w"), version, version), version)
        publishing_finished.set()

    mount_podinfo(tmp_path, build_podinfo_files(build_pod("w"), 1, 1), 1)
    threading.Thread(target=publish_versions).start()
    snapshots = [read_podinfo(str(tmp_path))]
    while not publishing_finished.is_set():
        snapshots.append(read_podinfo(str(tmp_path), snapshots[-1]))
    assert all(snapshot.limits.cpu == snapshot.limits.memory for snapshot in snapshots)
    assert read_podinfo(str(tmp_path), snapshots[-1]).limits == (199, 199)
