"""capacity.env under real shells and real runtimes."""

import re
import sys

import pytest

from capacity_agent.core.resources.amounts import UNSET, ResourcePair
from capacity_agent.sidecar.output.env_file import build_env_file
from tests.support.binaries import require_binary
from tests.support.commands import run_command

MEBIBYTE = 2**20


@pytest.fixture
def run_with_env_files(tmp_path):
    """A function that runs a command after sourcing one file for each capacity, in a strict shell."""

    def source_and_run(capacities, *argv, shell="sh", node_wide=UNSET, intermediate_command=":", **preset):
        script = "set -eu"
        for index, capacity in enumerate(capacities):
            path = tmp_path / f"{index}.env"
            path.write_text(build_env_file(ResourcePair(*capacity), node_wide))
            script += f"; . {path}"
            if index == 0:
                script += f"; {intermediate_command}"
        return run_command(shell, "-c", f'{script}; exec "$@"', shell, *argv, env={"PATH": "/usr/bin:/bin"} | preset)

    return source_and_run


def parse_variables(result):
    return dict(line.split("=", 1) for line in result.stdout.splitlines())


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    "preset", [{}, {"JAVA_TOOL_OPTIONS": "-Xmx1g -Da='$(b) *'", "OMP_NUM_THREADS": "4"}, {"TOKIO_WORKER_THREADS": "7"}]
)
def test_last_sourced_file_takes_precedence(run_with_env_files, shell, preset):
    variables = parse_variables(
        run_with_env_files(
            [(4000, 4096 * MEBIBYTE), (4000, 4096 * MEBIBYTE), (2500, 512 * MEBIBYTE)], "env", shell=shell, **preset
        )
    )
    assert variables == parse_variables(run_with_env_files([(2500, 512 * MEBIBYTE)], "env", shell=shell, **preset))
    assert variables["GOMAXPROCS"] == "2"
    assert variables["TOKIO_WORKER_THREADS"] == preset.get("TOKIO_WORKER_THREADS", "2")
    assert variables["OMP_NUM_THREADS"] == preset.get("OMP_NUM_THREADS", "2")
    assert variables["JAVA_TOOL_OPTIONS"].endswith(preset.get("JAVA_TOOL_OPTIONS", "483183820"))


def test_options_added_between_sourcings_preserved(run_with_env_files):
    intermediate_command = 'NODE_OPTIONS="--before $NODE_OPTIONS --after"'
    options = parse_variables(
        run_with_env_files(
            [(1000, 4096 * MEBIBYTE), (1000, 512 * MEBIBYTE)], "env", intermediate_command=intermediate_command
        )
    )["NODE_OPTIONS"]
    assert options.split() == ["--max-old-space-size=288", "--before", "--after"]


def test_node_wide_variables_overridden(run_with_env_files):
    preset = {"GOMAXPROCS": "8", "GOMEMLIMIT": "16000", "OMP_NUM_THREADS": "3"}
    variables = parse_variables(run_with_env_files([(938, 1000)], "env", node_wide=ResourcePair(7510, 16000), **preset))
    assert [variables[name] for name in preset] == ["1", "900", "3"]


def test_plain_export_lines_hold_values():
    text = build_env_file(ResourcePair(2500, 1000), UNSET)
    variables = dict(re.findall(r"^export (\w+)=([0-9.]+)$", text, re.MULTILINE))
    names = "CAPACITY_CPU_MILLI CAPACITY_CPUS CAPACITY_WHOLE_CPUS CAPACITY_MEMORY_BYTES GOMAXPROCS GOMEMLIMIT"
    assert [variables[name] for name in names.split()] == ["2500", "2.5", "2", "1000", "2", "900"]


@pytest.mark.parametrize(
    ("memory", "preset", "flags", "expected_heap"),
    [
        (1024 * MEBIBYTE, "", [], 256),
        (1024 * MEBIBYTE, "-XX:MaxRAMPercentage=75", [], 768),
        (1024 * MEBIBYTE, "-XX:MaxRAMPercentage=100", [], 1024),
        # A larger MaxRAM has the effect of JDK 27, which ignores the option and reads the machine's size.
        (1024 * MEBIBYTE, "-XX:MaxRAMPercentage=75", ["-XX:MaxRAM=16g"], 768),
        (1024 * MEBIBYTE, "-Xmx2g", [], 2048),
        (1024 * MEBIBYTE, "", ["-Xmx2g"], 2048),
        (256 * MEBIBYTE, "", ["-Xms512m"], 512),
        (1, "", [], 16),
    ],
)
def test_jvm_uses_share_as_machine_size(run_with_env_files, memory, preset, flags, expected_heap):
    argv = [require_binary("java"), *flags, "-Xlog:gc+init", "-XX:+UseG1GC", "-version"]
    output = run_with_env_files([(3000, memory)], *argv, JAVA_TOOL_OPTIONS=preset).stdout
    size, unit = re.search(r"Heap Max Capacity: (\d+)([MG])", output).groups()
    heap_mebibytes = int(size) * (1024 if unit == "G" else 1)
    assert heap_mebibytes == expected_heap
    assert re.search(r"(\d+) available", output)[1] == "3"


@pytest.mark.parametrize(
    ("memory", "preset", "flags", "min_heap", "max_heap"),
    [
        (512 * MEBIBYTE, "--no-warnings", [], 256, 512),
        (256 * MEBIBYTE, "", [], 192, 192),
        (255 * MEBIBYTE, "", [], 191, 191),
        (64 * MEBIBYTE, "", [], 48, 48),
        (512 * MEBIBYTE, "", ["--max-heap-size=400"], 400, 512),
        (512 * MEBIBYTE, "--max-old-space-size=900", [], 900, 1000),
        (512 * MEBIBYTE, "", ["--max-old-space-size=900"], 900, 1000),
        (1, "", [], 16, 32),
    ],
)
def test_nodejs_heap_fits_share(run_with_env_files, memory, preset, flags, min_heap, max_heap):
    result = run_with_env_files(
        [(1000, memory)],
        require_binary("node"),
        *flags,
        "-p",
        "v8.getHeapStatistics().heap_size_limit",
        NODE_OPTIONS=preset,
    )
    assert min_heap * MEBIBYTE <= int(result.stdout) <= max_heap * MEBIBYTE


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    ("preset", "expected_limit"),
    [
        ({"JAVA_TOOL_OPTIONS": "-XX:MaxRAMPercentage=75.0 -Da=1.5"}, 750_000_000),
        (
            {"JAVA_TOOL_OPTIONS": "-XX:MaxRAMPercentage=75", "JDK_JAVA_OPTIONS": "-XX:MaxRAMPercentage=62.5"},
            625_000_000,
        ),
        ({"JAVA_OPTS": "-XX:MaxRAMPercentage=8.099"}, 80_900_000),
        ({"_JAVA_OPTIONS": "-XX:MaxRAMPercentage=100"}, 1_000_000_000),
        ({"JAVA_OPTS": "-XX:MaxRAMPercentage=750"}, 900_000_000),
        ({"JAVA_OPTS": "-XX:MaxRAMPercentage=5 -XX:MaxRAMPercentage=$(exit)"}, 900_000_000),
    ],
)
def test_jvm_heap_limit_follows_user_percentage(run_with_env_files, shell, preset, expected_limit):
    result = run_with_env_files([(1000, 2 * 10**9), (1000, 10**9)], "env", shell=shell, **preset)
    options = parse_variables(result)["JAVA_TOOL_OPTIONS"]
    assert re.findall(r"ErgoHeapSizeLimit=(\d+)", options) == [str(expected_limit)]


@pytest.mark.parametrize(("preset", "is_limit_applied"), [("", False), ("--max-old-space-size=0", True)])
def test_nodejs_worker_thread_limits_need_unset_heap_size(run_with_env_files, preset, is_limit_applied):
    program = """
        const script = "console.log(require('v8').getHeapStatistics().heap_size_limit)";
        new worker_threads.Worker(script, {eval: true, resourceLimits: {maxOldGenerationSizeMb: 200}});
    """
    result = run_with_env_files([(1000, 4096 * MEBIBYTE)], require_binary("node"), "-e", program, NODE_OPTIONS=preset)
    assert (int(result.stdout) < 512 * MEBIBYTE) == is_limit_applied


def test_python_pool_has_process_per_whole_cpu(run_with_env_files):
    program = "import multiprocessing as m, os; pool = m.Pool(); print(os.cpu_count(), len(m.active_children()))"
    assert run_with_env_files([(3900, 512 * MEBIBYTE)], sys.executable, "-c", program).stdout == "3 3\n"
