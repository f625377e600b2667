"""capacity.env, which sizes a worker's runtime when a POSIX shell sources it.

The user's settings take precedence. The file records in CAPACITY_SET_NAME the value that it assigned to NAME, so it can
be sourced again after a change. Each setting is also on a plain `export` line, for parsers other than a shell.
"""

from capacity_agent.core.resources.amounts import ResourcePair

_MIB = 1 << 20
# OpenBLAS, MKL, BLIS, NumExpr, PyTorch and Arrow follow OMP_NUM_THREADS. Their own variables would override it, even
# in a script that sets it to 1 after sourcing this file.
_THREAD_COUNT_VARIABLES = (
    "GOMAXPROCS",
    "OMP_NUM_THREADS",
    "PYTHON_CPU_COUNT",
    "LOKY_MAX_CPU_COUNT",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
    "TOKIO_WORKER_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "DOTNET_PROCESSOR_COUNT",
)
# The JVM, Node and .NET fail to start with a much smaller memory setting.
_MIN_RUNTIME_MEMORY_BYTES = 32 * _MIB
# Node's heap is an old generation and a young one of three semi-spaces, which it sizes from the whole machine.
_MAX_SEMI_SPACE_MIB = 32
_SMALL_SEMI_SPACE_MIB = 2


def build_env_file(capacity: ResourcePair[int], node_wide: ResourcePair[int | None]) -> str:
    """Return the text of capacity.env. `node_wide` has the values that the downward API reports for missing limits."""
    cpu, memory = capacity
    whole_cpus = max(1, cpu // 1000)
    runtime_memory = max(memory, _MIN_RUNTIME_MEMORY_BYTES)
    # A variable that equals the node's capacity came from the downward API, not from the user, so it is replaced.
    node_cpus = node_wide.cpu and -(-node_wide.cpu // 1000)
    # JDK 27 ignores MaxRAM. The first flag keeps a later JDK starting, and the last then still bounds its heap.
    java_options = (
        f"-XX:+IgnoreUnrecognizedVMOptions -XX:ActiveProcessorCount={whole_cpus} -XX:MaxRAM={runtime_memory} "
        f"-XX:ErgoHeapSizeLimit={runtime_memory * 9 // 10}"
    )
    lines = [
        f"export CAPACITY_CPU_MILLI={cpu}",
        f"export CAPACITY_CPUS={cpu // 1000}.{cpu % 1000:03d}".rstrip("0").rstrip("."),
        f"export CAPACITY_WHOLE_CPUS={whole_cpus}",
        f"export CAPACITY_MEMORY_BYTES={memory}",
        *(_format_default(name, whole_cpus, node_cpus) for name in _THREAD_COUNT_VARIABLES),
        # Go's limit leaves out the memory that its runtime does not manage.
        _format_default("GOMEMLIMIT", max(1, memory * 9 // 10), node_wide.memory),
        _format_default("DOTNET_GCTotalPhysicalMemory", hex(runtime_memory), None),
        _format_prepended_options("JAVA_TOOL_OPTIONS", java_options, _format_heap_percentage(runtime_memory)),
        _format_prepended_options("NODE_OPTIONS", _format_node_options(runtime_memory * 3 // 4 // _MIB)),
    ]
    return "\n".join(lines) + "\n"


def _format_node_options(heap_mib: int) -> str:
    """Node rejects both sizes together with `--max-heap-size`, so the semi-space is set only for a small heap."""
    young_generation_mib = 3 * _MAX_SEMI_SPACE_MIB
    if heap_mib >= 2 * young_generation_mib:
        return f"--max-old-space-size={heap_mib - young_generation_mib}"
    return f"--max-old-space-size={heap_mib - 3 * _SMALL_SEMI_SPACE_MIB} --max-semi-space-size={_SMALL_SEMI_SPACE_MIB}"


def _format_heap_percentage(memory: int) -> str:
    """Return commands that set the last option's value to the user's MaxRAMPercentage of `memory`, to two decimals.

    The variables are in the order of their precedence in the JVM. Most start scripts pass JAVA_OPTS as arguments.
    """
    return (
        'capacity_option="$capacity_own ${JDK_JAVA_OPTIONS-} ${JAVA_OPTS-} ${_JAVA_OPTIONS-}"\n'
        "case $capacity_option in *-XX:MaxRAMPercentage=[1-9]*)\n"
        "  capacity_option=${capacity_option##*-XX:MaxRAMPercentage=}\n"
        "  capacity_option=${capacity_option%%[!0-9.]*}.\n"
        "  capacity_fraction=${capacity_option#*.}\n"
        "  capacity_fraction=${capacity_fraction%%.*}00\n"
        '  capacity_option=${capacity_option%%.*}${capacity_fraction%"${capacity_fraction#??}"}\n'
        "  case $capacity_option in [1-9]??|[1-9]???|10000)\n"
        f'    JAVA_TOOL_OPTIONS="${{JAVA_TOOL_OPTIONS%=*}}=$(({memory} * capacity_option / 10000))";;\n'
        "  esac;;\n"
        "esac\n"
    )


def _format_default(name: str, value: int | str, node_wide_value: int | None) -> str:
    replaceable = f'''""|"${{CAPACITY_SET_{name}-}}"''' + (f"|{node_wide_value}" if node_wide_value else "")
    return (
        f"capacity_own=${{{name}-}}\n"
        f"export {name}={value}\n"
        f"case $capacity_own in {replaceable}) export CAPACITY_SET_{name}={value};; *) {name}=$capacity_own;; esac"
    )


def _format_prepended_options(name: str, options: str, adjustment: str = "") -> str:
    """Return commands that put `options` before the user's, since the JVM and Node use an option's last value.

    The commands in `adjustment` run while the variable holds only `options`, and $capacity_own has the user's.
    """
    previous_options = f'"${{CAPACITY_SET_{name}:-none yet}}"'
    return (
        f"capacity_own=${{{name}-}}\n"
        f"case $capacity_own in *{previous_options}*) "
        f"capacity_own=${{capacity_own%%{previous_options}*}}${{capacity_own#*{previous_options}}};; esac\n"
        f'export {name}="{options}"\n'
        f"{adjustment}"
        f'export CAPACITY_SET_{name}="${name}${{capacity_own:+ }}"\n'
        f"{name}=$CAPACITY_SET_{name}$capacity_own"
    )
