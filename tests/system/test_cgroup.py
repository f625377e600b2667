"""Finding and reading the worker's cgroup, from files under a root."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capacity_agent.core.model.node_view import WorkerPodInfo
from capacity_agent.system.cgroup import parse_cpuset_millicores
from capacity_agent.system.worker_environment import HostEnvironment, PodEnvironment
from tests.support.builders import build_machine_files, build_podinfo_files, mount_podinfo, write_files

CGROUP_ROOT = "/sys/fs/cgroup"
UID = "1b20eafc-8de8-4032-a817-14338d96744c"
CONTAINER_ID = "f" * 64
V1_UNLIMITED = 9223372036854771712
V1_MOUNTS = "\n".join(
    [
        f"31 20 0:27 / {CGROUP_ROOT}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct",
        f"32 20 0:28 / {CGROUP_ROOT}/memory rw - cgroup cgroup rw,memory",
        f"33 20 0:29 / {CGROUP_ROOT}/unified rw - cgroup2 cgroup2 rw",
    ]
)
POD = {"metadata": {"name": "w", "namespace": "default", "uid": UID}}


def read_host_cgroup(root, files, without=()):
    """Write a host's default files and `files`, except the paths in `without`. Return the cgroup limits."""
    all_files = build_machine_files() | files
    write_files(root, {name: text for name, text in all_files.items() if name not in without})
    _, observed = HostEnvironment(str(root), "machine", "w").read()
    return observed.cgroup


def build_pod_environment(root, host_cgroup=""):
    return PodEnvironment(root=str(root), node="node-a", container="", host_cgroup=host_cgroup)


def read_pod_cgroup(root, files, host_cgroup=""):
    """Write the files of a sidecar that has its leaf_limit limits, and `files`. Return the worker's cgroup limits."""
    sidecar_files = build_machine_files(cpu_max="10000 100000", memory_max="4096")
    write_files(root, sidecar_files | build_podinfo_files(POD) | files)
    _, observed = build_pod_environment(root, host_cgroup).read(WorkerPodInfo(UID, CONTAINER_ID))
    return observed.cgroup


def build_cgroup_files(directory, cpu="max 100000", memory="max"):
    return {f"{directory}/cpu.max": cpu, f"{directory}/memory.max": memory}


def get_limits(cgroup):
    return cgroup.cpu.limit, cgroup.memory.limit


def test_ancestor_search_stops_at_mount_point(tmp_path):
    files = {"/proc/self/cgroup": "0::/a/b"} | build_cgroup_files("/sys/fs", "1000 100000", "1")
    files |= build_cgroup_files(f"{CGROUP_ROOT}/a", "200000 100000", "8192") | build_cgroup_files(
        f"{CGROUP_ROOT}/a/b", memory="16384"
    )
    assert get_limits(read_host_cgroup(tmp_path, files)) == (2000, 8192)


def test_privileged_container_without_root_limit_files(tmp_path):
    files = {"/proc/self/cgroup": "0::/system.slice/ctr"} | build_cgroup_files(f"{CGROUP_ROOT}/system.slice")
    files |= build_cgroup_files(f"{CGROUP_ROOT}/system.slice/ctr", "25000 100000")
    assert get_limits(read_host_cgroup(tmp_path, files, without=build_cgroup_files(CGROUP_ROOT))) == (250, "max")


def test_membership_relative_to_mount_root(tmp_path):
    files = build_cgroup_files(f"{CGROUP_ROOT}/ctr", "150000 100000") | {
        "/proc/self/cgroup": "0::/kubepods.slice/podA/ctr",
        "/proc/self/mountinfo": f"30 20 0:26 /kubepods.slice/podA {CGROUP_ROOT} rw shared:1 - cgroup2 cgroup2 rw",
    }
    assert get_limits(read_host_cgroup(tmp_path, files)) == (1500, "max")


@pytest.mark.parametrize(
    ("quota", "memory", "expected"), [("-1", "9223372036854771712", ("max", "max")), ("50000", "8192", (500, 8192))]
)
def test_hybrid_host_reads_each_controller_hierarchy(tmp_path, quota, memory, expected):
    files = {
        "/proc/self/cgroup": "3:cpu,cpuacct:/\n2:memory:/\n0::/",
        "/proc/self/mountinfo": V1_MOUNTS,
        f"{CGROUP_ROOT}/cpu,cpuacct/cpu.cfs_quota_us": quota,
        f"{CGROUP_ROOT}/cpu,cpuacct/cpu.cfs_period_us": "100000",
        f"{CGROUP_ROOT}/memory/memory.limit_in_bytes": memory,
    }
    assert get_limits(read_host_cgroup(tmp_path, files)) == expected


@pytest.mark.parametrize(
    ("text", "expected_reason"), [("", "is empty"), ("50000 0", "'50000 0'"), ("\x00\x1b", "\\x1b")]
)
def test_malformed_or_missing_file_is_unknown(tmp_path, text, expected_reason):
    cgroup = read_host_cgroup(tmp_path, {f"{CGROUP_ROOT}/cpu.max": text}, without=[f"{CGROUP_ROOT}/memory.max"])
    assert get_limits(cgroup) == (None, None)
    assert expected_reason in cgroup.cpu.unknown_reason
    assert "memory.max is missing" in cgroup.memory.unknown_reason


def test_sandbox_without_cgroups_is_unknown(tmp_path):
    assert get_limits(read_host_cgroup(tmp_path, {"/proc/self/mountinfo": "1 0 0:1 / / rw - 9p none rw"})) == (
        None,
        None,
    )


def test_cpu_weight_and_memory_high_ignored(tmp_path):
    assert get_limits(
        read_host_cgroup(tmp_path, {f"{CGROUP_ROOT}/memory.high": "4096", f"{CGROUP_ROOT}/cpu.weight": "1"})
    ) == ("max", "max")


def test_sidecar_cgroup_not_used_for_worker(tmp_path):
    cgroup = read_pod_cgroup(tmp_path, {})
    assert get_limits(cgroup) == (None, None)
    assert "shareProcessNamespace" in cgroup.cpu.unknown_reason


def test_cgroup_found_through_worker_process(tmp_path):
    files = {"/proc/7/cgroup": "0::/../cri-containerd-other.scope", "/proc/9/cgroup": f"0::/../{CONTAINER_ID}.scope"}
    files |= build_cgroup_files(f"/proc/7/root{CGROUP_ROOT}", "1000 100000") | build_cgroup_files(
        f"/proc/9/root{CGROUP_ROOT}", "42000 100000", "8192"
    )
    assert get_limits(read_pod_cgroup(tmp_path, files)) == (420, 8192)


@pytest.mark.parametrize(
    "path_segments",
    [
        ("kubepods", "burstable", f"pod{UID}", CONTAINER_ID),
        ("kubepods.slice", f"kubepods-pod{UID.replace('-', '_')}.slice", f"crio-{CONTAINER_ID}.scope"),
    ],
    ids=["cgroupfs", "systemd"],
)
@pytest.mark.parametrize("mount", ["/host", f"/proc/9/root{CGROUP_ROOT}"], ids=["host mount", "privileged worker"])
def test_kubepods_limit_is_shared_limit(tmp_path, path_segments, mount):
    files = {"/proc/9/cgroup": f"0::/{'/'.join(path_segments)}"}
    for depth in range(1, len(path_segments) + 1):
        files |= build_cgroup_files(
            "/".join([mount, *path_segments[:depth]]), memory="7604592640" if depth == 1 else "max"
        )
    files |= build_cgroup_files("/".join([mount, *path_segments[:-1]]), "200000 100000")
    cgroup = read_pod_cgroup(tmp_path, files, "/host" if mount == "/host" else "")
    assert get_limits(cgroup) == (2000, "max")
    assert cgroup.memory.shared_limit == 7604592640


def build_v1_memory_files(cgroup_root, leaf_limit, hierarchical_limit):
    stat = f"cache 0\nhierarchical_memory_limit {hierarchical_limit}\nhierarchical_memsw_limit 4096\ntotal_cache 0"
    return {f"{cgroup_root}/memory/memory.limit_in_bytes": str(leaf_limit), f"{cgroup_root}/memory/memory.stat": stat}


@pytest.mark.parametrize(
    ("leaf_limit", "hierarchical_limit", "expected", "is_ancestor_limit"),
    [
        (V1_UNLIMITED, 2**29, 2**29, True),
        (2**30, 2**29, 2**29, True),
        (2**28, 2**28, 2**28, False),
        (V1_UNLIMITED, V1_UNLIMITED, "max", False),
        (2**28, "lots", 2**28, False),
    ],
)
def test_v1_hierarchical_memory_limit_on_host(tmp_path, leaf_limit, hierarchical_limit, expected, is_ancestor_limit):
    files = build_v1_memory_files(CGROUP_ROOT, leaf_limit, hierarchical_limit) | {
        "/proc/self/cgroup": "2:memory:/ecs/task/ctr",
        "/proc/self/mountinfo": f"32 20 0:28 /ecs/task/ctr {CGROUP_ROOT}/memory ro - cgroup cgroup rw,memory",
    }
    first, second = (read_host_cgroup(tmp_path / name, files).memory for name in "ab")
    assert first.limit == expected
    has_same_cgroup_id = bool(first.cgroup_id) and first.cgroup_id == second.cgroup_id
    assert has_same_cgroup_id is is_ancestor_limit


def test_v1_hierarchical_memory_limit_is_shared_in_pod(tmp_path):
    files = {"/proc/9/cgroup": f"2:memory:/{CONTAINER_ID}"} | build_v1_memory_files(
        f"/proc/9/root{CGROUP_ROOT}", V1_UNLIMITED, 2**33
    )
    memory = read_pod_cgroup(tmp_path, files).memory
    assert memory.limit == "max"
    assert memory.shared_limit == 2**33


@pytest.mark.parametrize("parent", ["", "/system.slice/containerd.service", "/system.slice/k3s-agent.service"])
@pytest.mark.parametrize("qos", ["-burstable", ""])
def test_flat_cgroup_found_beside_sandbox(tmp_path, parent, qos):
    pod_slice = f"kubepods{qos}-pod{UID.replace('-', '_')}.slice"
    flat_prefix = f"/host{parent}/{pod_slice}:cri-containerd:"
    files = build_cgroup_files(f"/host/kubepods.slice/{pod_slice}") | build_cgroup_files(
        flat_prefix + "a" * 64, "1000 100000"
    )
    files |= build_cgroup_files(f"/host{parent}", memory="4096") | build_cgroup_files(
        flat_prefix + CONTAINER_ID, "50000 100000", "8192"
    )
    cgroup = read_pod_cgroup(tmp_path, files, "/host")
    assert get_limits(cgroup) == (500, 8192)
    assert cgroup.memory.shared_limit == 4096


@pytest.mark.parametrize(
    ("files", "expected_shared_limit"),
    [
        ({"/proc/self/status": "Name:\tx\nCpus_allowed_list:\t2-3,6\n"}, 3000),
        ({"/proc/self/status": "Cpus_allowed_list:\t0-127"}, None),
        ({"/proc/self/status": "Cpus_allowed_list:\t0-3", f"{CGROUP_ROOT}/cpuset.cpus.effective": "0-1"}, 2000),
        (
            {
                "/proc/self/cgroup": "4:cpuset:/",
                "/proc/self/mountinfo": f"32 20 0:28 / {CGROUP_ROOT}/cpuset ro - cgroup cgroup rw,cpuset",
                f"{CGROUP_ROOT}/cpuset/cpuset.cpus": "1",
            },
            1000,
        ),
    ],
)
def test_affinity_and_cpuset_bound_host_cpu(tmp_path, files, expected_shared_limit):
    assert read_host_cgroup(tmp_path, files).cpu.shared_limit == expected_shared_limit


def test_host_reports_limited_parent_cgroups(tmp_path):
    write_files(
        tmp_path,
        build_machine_files()
        | build_cgroup_files(f"{CGROUP_ROOT}/a", "600000 100000", "4096")
        | build_cgroup_files(f"{CGROUP_ROOT}/a/b", "400000 100000"),
    )
    write_files(
        tmp_path,
        build_cgroup_files(f"{CGROUP_ROOT}/a/b/c", "300000 100000", "8192")
        | build_cgroup_files(f"{CGROUP_ROOT}/a/b/d"),
    )
    hosts = []
    for leaf in "cd":
        write_files(tmp_path, {"/proc/self/cgroup": f"0::/a/b/{leaf}"})
        hosts.append(HostEnvironment(str(tmp_path), "machine", leaf).read()[0].host)
    limited, unlimited = hosts
    assert limited.limit == (3000, 4096)
    assert unlimited.limit == (4000, 4096)
    assert limited.parent_cgroups == (((unlimited.cgroup_id.cpu, 4000), (unlimited.cgroup_id.memory, 6000)), ())
    assert unlimited.parent_cgroups == (limited.parent_cgroups.cpu[1:], ())


@pytest.mark.parametrize(
    ("online", "meminfo", "expected"),
    [("0\n", "MemTotal:  2097152 kB\nMemFree: 1 kB\n", (1000, 2**31)), ("x", "MemTotal: 0 kB", (None, None))],
)
def test_pod_reads_machine_capacity(tmp_path, online, meminfo, expected):
    write_files(tmp_path, build_podinfo_files(POD))
    environment = build_pod_environment(tmp_path)
    assert environment.read()[1].machine == (None, None)
    write_files(tmp_path, {"/sys/devices/system/cpu/online": online, "/proc/meminfo": meminfo})
    assert environment.read()[1].machine == expected


@given(st.sets(st.integers(0, 300), min_size=1))
def test_cpuset_parsed_to_millicores(cpus):
    starts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    ends = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    text = ",".join(f"{start}-{end}" if start < end else str(start) for start, end in zip(starts, ends, strict=True))
    assert parse_cpuset_millicores(text) == 1000 * len(cpus)


@pytest.mark.parametrize(
    ("name", "text"), [("cpu.max", "50000 100000"), ("memory.max", 2**30), ("cpuset.cpus.effective", "0")]
)
def test_cgroup_change_visible_in_next_read(tmp_path, name, text):
    mount_podinfo(tmp_path, build_podinfo_files(POD), 1)
    write_files(tmp_path, {"/proc/9/cgroup": f"0::/../{CONTAINER_ID}"})
    cgroup = write_files(tmp_path / f"proc/9/root{CGROUP_ROOT}", {"cpu.max": "max 100000", "memory.max": "max"})
    environment = build_pod_environment(tmp_path)
    pod_info = WorkerPodInfo(UID, CONTAINER_ID)
    environment.read(pod_info)
    before = environment.read(pod_info)
    again = environment.read(pod_info)
    assert again is before
    write_files(cgroup, {name: text})
    assert environment.read(pod_info) != before
